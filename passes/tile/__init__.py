"""The passes that schedule a tile kernel."""
