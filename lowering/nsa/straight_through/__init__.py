"""The kernels of the straight-through estimator. Each sum belongs to one warp, and so has a fixed order."""
