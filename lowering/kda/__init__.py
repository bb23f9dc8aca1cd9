"""The kernels of Kimi Delta Attention."""
