from collections.abc import Callable
from typing import final

import torch

OPERATIONS: tuple[str, ...]

@final
class Device:
    def __new__(cls, library: str, is_hip: bool, index: int, /) -> Device: ...
    def load(self, image: bytes, name: str, shared_bytes: int, /) -> int: ...

@final
class Launcher:
    def __new__(
        cls,
        device: Device,
        torch_device: torch.device,
        words: bytes,
        dtypes: tuple[torch.dtype, ...],
        allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor],
        current_device: Callable[[], int],
        current_stream: Callable[[int], int],
        /,
    ) -> Launcher: ...
    def specialized(self, *examples: torch.Tensor) -> Launcher | None: ...
    def keep_apart(self, neighbours: bytes, /) -> None: ...
    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...] | None: ...
