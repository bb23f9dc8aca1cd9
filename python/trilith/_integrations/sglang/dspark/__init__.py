"""Drafting, scheduling and verification in a round of DSpark."""
