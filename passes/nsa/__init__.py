"""NSA's passes."""
