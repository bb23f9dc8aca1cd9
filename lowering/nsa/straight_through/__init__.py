"""The kernels of the straight-through estimator. Each sum belongs to one warp, and so has a fixed order."""

from trilith.lowering.nsa.straight_through.importance import importance_backward
from trilith.lowering.nsa.straight_through.weights import block_weights_backward

__all__ = ["block_weights_backward", "importance_backward"]
