"""KDA's passes."""
