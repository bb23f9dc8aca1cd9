"""Moving tokens, in plain PyTorch."""

from torch import Tensor


def reorder(x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    absent = ((sources < 0) | (sources >= x.shape[1]))[..., None]
    return x.gather(1, sources.long()[..., None].masked_fill(absent, 0).expand_as(x)).masked_fill(absent, 0)


def reorder_backward(d_y: Tensor, places: Tensor) -> Tensor:
    return reorder(d_y, places, places)
