"""The AMD back end."""
