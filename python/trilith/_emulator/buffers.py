"""Global memory."""

import numpy as np

from trilith._emulator.footprints import check_range
from trilith._emulator.hazards import HazardError
from trilith._emulator.values import Array, every, some


class Buffer:
    """A kernel argument, whose first byte is taken to be aligned to 16."""

    def __init__(self, data: Array, name: str) -> None:
        self.data, self._name = data, name
        self._overwritten: list[tuple[Array, Array, Array]] = []

    def _locate(self, offsets: Array, size: int) -> tuple[Array, Array]:
        data = self.data
        check_range(offsets, size, len(data), self._name)
        return data[: len(data) // size * size].reshape(-1, size), offsets // size

    def load(self, offsets: Array, size: int, mask: Array) -> Array:
        """A row of bytes for each offset, which is zeros where `mask` is false."""
        if every(mask):
            rows, index = self._locate(offsets, size)
            return rows.take(index, axis=0)
        loaded = np.zeros((len(offsets), size), np.uint8)
        if some(mask):
            rows, index = self._locate(offsets[mask], size)
            loaded[mask] = rows.take(index, axis=0)
        return loaded

    def store(self, offsets: Array, data: Array) -> None:
        rows, index = self._locate(offsets, data.shape[1])
        self._overwritten.append((rows, index, rows.take(index, axis=0)))
        rows[index] = data
        if some(differs := rows.take(index, axis=0) != data):
            offset = offsets[differs.any(axis=1).argmax()]
            raise HazardError(
                "race", f"writes different values to offset {offset} of {self._name} from several threads"
            )

    def add(self, offsets: Array, values: Array) -> Array:
        """Adds i32 values one after another, and gives what each found."""
        rows, index = self._locate(offsets, 4)
        self._overwritten.append((rows, index, rows.take(index, axis=0)))
        words, before = rows.view(np.int32)[:, 0], np.empty_like(values)
        for turn, place in enumerate(index):
            before[turn] = words[place]
            words[place] += values[turn]
        return before

    def undo(self) -> None:
        """Takes back every store."""
        while self._overwritten:
            rows, index, old = self._overwritten.pop()
            rows[index] = old
