"""The kernels of DSpark."""
