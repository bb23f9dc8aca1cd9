"""A simt vector as a list of elements, each held in an LLVM scalar or in one half of a pair.

LLVM compiles long vectors slowly and shuffles them with real moves. Here a shuffle only reorders a Python list, and
instructions appear where elements are packed into the registers that an instruction wants.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of, integer
from trilith.lowering.llvm.builder import Builder


@dataclass(frozen=True)
class Half:
    """One element of a vector of two 16-bit values."""

    pair: Value
    index: int
    rounded_from: Value | None = None  # Paired anew, two such f32 values cost one conversion and no permutation.


Element: TypeAlias = Value | Half
RoundPair: TypeAlias = Callable[[Builder, Value, Value, ir.Type], Value]


def count_of(type_: ir.Type) -> int:
    return int(type_.shape[0]) if isinstance(type_, ir.VectorType) else 1


def bytes_of(type_: ir.Type) -> int:
    return count_of(type_) * int(element_of(type_).width) // 8


def is_paired(type_: ir.Type) -> bool:
    """Whether two of its elements share a register."""
    return getattr(element_of(type_), "width", 0) == 16


def piece_types(type_: ir.Type) -> list[ir.Type]:
    """Pieces are what arithmetic works on and loops carry: scalars, except that 16-bit elements go in pairs."""
    element, count = element_of(type_), count_of(type_)
    if not is_paired(element):
        return [element] * count
    return [ir.VectorType.get([2], element)] * (count // 2) + [element] * (count % 2)


def from_pieces(pieces: Sequence[Value]) -> list[Element]:
    elements: list[Element] = []
    for piece in pieces:
        elements += [Half(piece, 0), Half(piece, 1)] if isinstance(piece.type, ir.VectorType) else [piece]
    return elements


class Registers:
    """The elements of each simt value of a kernel, and views of them as scalars, pieces and 32-bit words."""

    def __init__(self, builder: Builder, round_pair: RoundPair) -> None:
        self._builder = builder
        self._round_pair = round_pair
        self._elements: dict[Value, Sequence[Element]] = {}

    def __getitem__(self, value: Value) -> Sequence[Element]:
        return self._elements[value]

    def __setitem__(self, value: Value, elements: Sequence[Element]) -> None:
        self._elements[value] = elements

    def scalars(self, value: Value) -> list[Value]:
        return [self._scalar(element) for element in self[value]]

    def scalar(self, value: Value) -> Value:
        return self._scalar(self[value][0])

    def pieces(self, value: Value) -> list[Value]:
        elements = self[value]
        if not is_paired(value.type):
            return list(elements)
        pairs = [self._pair(low, high) for low, high in zip(elements[::2], elements[1::2], strict=False)]
        return [*pairs, self._scalar(elements[-1])] if len(elements) % 2 else pairs

    def set_pieces(self, values: Sequence[Value], pieces: Sequence[Value]) -> None:
        """Shares out `pieces`, in order, among several values."""
        start = 0
        for value in values:
            end = start + len(piece_types(value.type))
            self[value] = from_pieces(pieces[start:end])
            start = end

    def set_rounded(self, value: Value, sources: Sequence[Value]) -> None:
        """Defines a vector of 16-bit floats by the f32 values that round to it."""
        type_ = element_of(value.type)
        elements: list[Element] = []
        for low, high in zip(sources[::2], sources[1::2], strict=False):
            pair = self._round_pair(self._builder, low, high, type_)
            elements += [Half(pair, 0, low), Half(pair, 1, high)]
        if len(sources) % 2:
            elements.append(self._builder.value("llvm.fptrunc", type_, sources[-1]))
        self[value] = elements

    def words(self, value: Value) -> list[Value]:
        """The value's bits in i32 words, lowest first. The last is padded with zeros."""
        builder = self._builder
        words: list[Value] = []
        position = 0
        for piece in self.pieces(value):
            width = _width(piece.type)
            bits = builder.bitcast(piece, integer(width))
            word = builder.resize(bits, builder.i32)
            if position % 32:
                shifted = builder.with_constant("llvm.shl", word, position % 32)
                word = builder.value("llvm.or", builder.i32, words.pop(), shifted)
            words.append(word)
            if width == 64:
                words.append(builder.resize(builder.with_constant("llvm.lshr", bits, 32), builder.i32))
            position += width
        return words

    def set_words(self, value: Value, words: Sequence[Value]) -> None:
        builder = self._builder
        pieces = []
        position = 0
        for type_ in piece_types(value.type):
            width = _width(type_)
            word = words[position // 32]
            if position % 32:
                word = builder.with_constant("llvm.lshr", word, position % 32)
            bits = builder.resize(word, integer(width))
            if width == 64:
                high = builder.resize(words[position // 32 + 1], builder.i64)
                bits = builder.value("llvm.or", builder.i64, bits, builder.with_constant("llvm.shl", high, 32))
            pieces.append(builder.bitcast(bits, type_))
            position += width
        self[value] = from_pieces(pieces)

    def _scalar(self, element: Element) -> Value:
        return self._builder.element(element.pair, element.index) if isinstance(element, Half) else element

    def _pair(self, low: Element, high: Element) -> Value:
        if isinstance(low, Half) and isinstance(high, Half):
            if low.pair == high.pair and (low.index, high.index) == (0, 1):
                return low.pair
            if low.rounded_from is not None and high.rounded_from is not None:
                return self._round_pair(self._builder, low.rounded_from, high.rounded_from, element_of(low.pair.type))
        return self._builder.vector([self._scalar(low), self._scalar(high)])


def round_separately(builder: Builder, low: Value, high: Value, type_: ir.Type) -> Value:
    return builder.vector([builder.value("llvm.fptrunc", type_, source) for source in (low, high)])


def _width(piece: ir.Type) -> int:
    return 32 if isinstance(piece, ir.VectorType) else int(piece.width)
