"""The kernels of Native Sparse Attention."""
