"""DSpark's passes."""
