"""Steps from one level of the IR down to the next."""
