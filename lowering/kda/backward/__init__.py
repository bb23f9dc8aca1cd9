"""KDA's backward kernels. None uses an atomic add, so every sum has a fixed order."""
