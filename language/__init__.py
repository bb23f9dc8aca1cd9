"""The language in which passes and kernel bodies build IR: Python's operators on values, and tiles."""
