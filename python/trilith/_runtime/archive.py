"""The file that `Program.save` writes: a header, binary members, and a JSON index that says what they are.

    offset  bytes
         0      8  MAGIC
         8     32  the SHA-256 of everything after it
        40      4  the format's version
        44      8  the file's size
        52      8  the index's offset; it is compressed with zlib, and runs to the end
        60         the members, which the index names by offset and length

Integers are little-endian. No version may change the first 52 bytes, so that any release can tell a newer file from a
damaged one.
"""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import torch
from torch import Tensor

from trilith._runtime.arguments import torch_dtype
from trilith._runtime.atomic import replacing

VERSION = 2  # which may hold calls of PyTorch's ops
MAGIC = b"\x89trilith"

Member: TypeAlias = tuple[int, int]  # an offset and a length

_SEAL = struct.Struct("<8s32s")
_FIELDS = struct.Struct("<IQQ")
_HEADER_BYTES = _SEAL.size + _FIELDS.size


def pack(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode())


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


class Writer:
    """Each `add` gives the JSON value from which a `Reader` gets the same thing back. What repeats is held once."""

    def __init__(self, file: BinaryIO) -> None:
        self.index: dict[str, Any] = {}
        self._file = file
        self._members: dict[bytes, Member] = {}  # by digest
        self._tensors: dict[object, tuple[Tensor, Any]] = {}  # by memory: equal tensors may yet be updated apart

    def add_bytes(self, data: bytes) -> Member:
        digest = hashlib.sha256(data).digest()
        if digest not in self._members:
            self._members[digest] = self._append(data)
        return self._members[digest]

    def add_tensor(self, name: str, tensor: Tensor) -> Any:
        if tensor.untyped_storage().device.type == "meta":
            raise ValueError(f"{name}: found a tensor that has no values, expected one to save with the program")
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._tensors:
            # The kernels read some matrices in either order, and would have to copy one that had changed its own.
            transposed = tensor.dim() == 2 and not tensor.is_contiguous() and tensor.t().is_contiguous()
            stored = (tensor.t() if transposed else tensor).detach().cpu().contiguous()
            member = self._append(stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy().data)
            dtype = str(tensor.dtype).removeprefix("torch.")
            entry = {"dtype": dtype, "shape": stored.shape, "transposed": transposed, "member": member}
            self._tensors[key] = tensor, entry
        return self._tensors[key][1]

    def _append(self, data: bytes | memoryview) -> Member:
        return self._file.tell(), self._file.write(data)


class Reader:
    """It reads only while its file is open."""

    def __init__(self, file: BinaryIO, version: int, index: Member) -> None:
        self._file, self.version = file, version
        self._tensors: dict[tuple[object, ...], Tensor] = {}
        self.index = unpack(self.bytes(index))

    def bytes(self, member: Member) -> bytes:
        offset, length = member
        self._file.seek(offset)
        return self._file.read(length)

    def tensor(self, entry: Any) -> Tensor:
        """On the CPU."""
        key = (*entry["member"], entry["dtype"], *entry["shape"])  # Tensors with no elements share an offset.
        if key not in self._tensors:
            tensor = torch.empty(entry["shape"], dtype=torch_dtype(entry["dtype"]), device="cpu")
            file: Any = self._file
            file.seek(entry["member"][0])
            file.readinto(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy())
            self._tensors[key] = tensor.t() if entry["transposed"] else tensor
        return self._tensors[key]


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """The file appears, whole and on the disk, only if the block succeeds."""
    place = Path(os.path.realpath(path))
    if place.exists() and not place.is_file():
        raise ValueError(f"{os.fspath(path)}: found a folder or a device, expected the name of a file")
    with replacing(place, 0o666) as file:
        file.write(bytes(_HEADER_BYTES))
        writer = Writer(file)
        yield writer
        offset, length = writer.add_bytes(pack(writer.index))
        file.seek(_SEAL.size)
        file.write(_FIELDS.pack(VERSION, offset + length, offset))
        digest = _digest(file)
        file.seek(0)
        file.write(_SEAL.pack(MAGIC, digest))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """A file that is not whole, or not of a known version, raises a ValueError that says so."""
    with open(os.fspath(path), "rb") as file:
        try:
            version, index = _verify(file)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        yield Reader(file, version, index)


def _verify(file: BinaryIO) -> tuple[int, Member]:
    header, found = file.read(_HEADER_BYTES), file.seek(0, os.SEEK_END)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ValueError(f"not a trilith program: found {header[:16]!r} at the start, expected {MAGIC!r}")
    if found < _HEADER_BYTES:
        raise ValueError(f"the file is truncated: found {found} bytes, expected more than {_HEADER_BYTES}")
    (_, digest), (version, size, offset) = _SEAL.unpack_from(header), _FIELDS.unpack_from(header, _SEAL.size)
    if found != size:
        fault = "is truncated" if found < size else "was altered"
        raise ValueError(f"the file {fault}: found {found} bytes, expected {size}")
    if digest != _digest(file):
        raise ValueError("the file was altered or damaged: its contents do not match its checksum")
    if version > VERSION:
        raise ValueError(f"a newer trilith saved this file: found format version {version}, expected {VERSION} or less")
    return version, (offset, size - offset)


def _digest(file: Any) -> bytes:
    file.seek(_SEAL.size)
    return hashlib.file_digest(file, "sha256").digest()
