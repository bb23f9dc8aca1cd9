"""A view of memory, which lets decoding take its operands where a serving engine keeps them."""

from collections.abc import Mapping
from typing import Any

from trilith.dialect.fields import FLOATS, INTEGERS, Axis, Field, Length, Tensor, View
from trilith.dialect.spec import Declaration, require

_STORAGE, _ROW = Axis("storage length", dynamic=True), Axis("row length")


class Strided(Declaration, name="kda.strided"):
    """The tensor that starts at `offset` in `storage`. Its leading axes have `strides`, and the others are dense.

    `storage` is a vector, or a matrix whose rows are the result's last axis. The offset and the strides then count
    rows, which keeps them within 32 bits for any pool of states. `sizes` has the result's dynamic sizes.

    Only `kda.recurrent` takes the result. If it updates it as a pool, it updates `storage`.
    """

    storage = Tensor((_STORAGE,), FLOATS + INTEGERS)
    offset = Length()
    sizes = strides = Length(many=True)
    result = View(like="storage", free="shape")

    @property
    def has_rows(self) -> bool:
        return len(self.shape("storage")) == 2

    def variants(self) -> Mapping[str, Field[Any]]:
        return {"storage": Tensor((_STORAGE, _ROW), FLOATS + INTEGERS)} if self.has_rows else {}

    def check(self) -> None:
        shape, found, count = self.shape("result"), self.result.type, len(self.strides)
        dynamic = [axis for axis, size in enumerate(shape) if size is None]
        require(len(self.sizes) == len(dynamic), f"needs {len(dynamic)} sizes for {found}, found {len(self.sizes)}")
        least, most = max(dynamic, default=0) + 1, len(shape) - self.has_rows
        require(least <= count <= most, f"needs {least} to {most} strides for {found}, found {count}")
        if self.has_rows:
            width = self.size(_ROW)
            require(shape[-1] == width, f"result must end in the row length {width}, found {found}")
