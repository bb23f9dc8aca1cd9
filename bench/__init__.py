"""Checks, then times, trilith beside its peers and the floor. Run it as `python -m bench`."""
