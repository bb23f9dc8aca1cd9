"""The `trilith` and `trilith-opt` commands."""
