"""Reads the list of calls that `trilith compile --shapes` compiles. docs/ahead-of-time.md describes the file."""

import difflib
import importlib
import inspect
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from trilith._torch.checks import FLOATS, INTEGERS, mismatch
from trilith.dialect.families import FAMILIES

VERSION = 1
# The public functions that are not ops.
HELPERS = ("patch_fla", "load_deepspec_checkpoint", "fit_temperatures", "measure_step_curve")

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, *INTEGERS, torch.bool)}
_TENSOR = re.compile(
    r"""\s* (?:torch\.)? (?P<dtype>\w+) \s*
    (?: \[ (?P<sizes>[^\]]*) \] (?: (?P<transposed>\.T) | \s* strides \s* \[ (?P<strides>[^\]]*) \] )? )? \s*""",
    re.VERBOSE,
)


class Entry(NamedTuple):
    name: str  # for messages
    function: Callable[..., Any]
    arguments: dict[str, Any]  # with meta tensors
    backward: bool


def read_shapes(data: bytes) -> list[Entry]:
    """Any fault raises a ValueError that names the line, or the entry and its argument."""
    try:
        # Windows' tools write UTF-16, or UTF-8 behind a byte order mark.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(mismatch(f"line {line}", f"the byte {data[error.start]:#04x}", "UTF-8 text")) from None
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"not TOML: {error}") from None
    version = tables.pop("version", None)
    if type(version) is not int or version != VERSION:
        newer = ", since this trilith reads no newer file" if type(version) is int and version > VERSION else ""
        raise ValueError(mismatch("version", repr(version), f"the first line to be `version = {VERSION}`{newer}"))
    entries = [entry for key, table in tables.items() for entry in _entries(key, table)]
    if not entries:
        raise ValueError("found no call, expected a table such as [[nsa.parallel_nsa]]")
    return entries


def _entries(key: str, value: object) -> Iterable[Entry]:
    """The key is a family's name, or an op's."""
    is_family = key in FAMILIES and isinstance(value, dict)
    functions = {name: each for family in ([key] if is_family else FAMILIES) for name, each in _ops(family).items()}
    if not is_family and key not in functions:
        raise ValueError(f"found {key!r}, expected a table such as [[nsa.parallel_nsa]], of {', '.join(FAMILIES)}")
    for op, tables in (value if is_family and isinstance(value, dict) else {key: value}).items():
        if op not in functions:
            raise ValueError(mismatch(key, repr(op), _choices(op, functions)))
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            name = f"{f'{key}.' * is_family}{op}, entry {number}"
            try:
                yield _entry(name, functions[op], table)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


def _ops(family: str) -> dict[str, Callable[..., Any]]:
    module = importlib.import_module(f"trilith.{family}")
    public = {name: getattr(module, name) for name in module.__all__ if name not in HELPERS}
    return {name: each for name, each in public.items() if inspect.isfunction(each)}


def _entry(name: str, function: Callable[..., Any], table: object) -> Entry:
    if not isinstance(table, dict):
        raise ValueError(f"found {table!r}, expected a table of arguments")
    if not isinstance(backward := table.pop("backward", False), bool):
        raise ValueError(mismatch("backward", repr(backward), "true or false"))
    parameters = inspect.signature(function).parameters
    for key in table:
        if key not in parameters:
            raise ValueError(f"found the argument {key!r}, expected {_choices(key, [*parameters, 'backward'])}")
    return Entry(name, function, {key: _value(key, value, backward) for key, value in table.items()}, backward)


def _value(key: str, value: object, backward: bool) -> object:
    if isinstance(value, list):
        return [_value(key, each, backward) for each in value]
    if not isinstance(value, str):
        return value
    match = _TENSOR.fullmatch(value)
    if match is None:
        raise ValueError(mismatch(key, repr(value), 'a tensor such as "float16[1, 4096, 16, 128]"'))
    if match["dtype"] not in _DTYPES:
        expected = f"a number or a flag without quotes, or a tensor of {', '.join(_DTYPES)}"
        raise ValueError(mismatch(key, repr(value), expected))
    dtype = _DTYPES[match["dtype"]]
    if match["sizes"] is None:
        return dtype
    sizes, strides = (_numbers(key, value, match[name] or "") for name in ("sizes", "strides"))
    if match["transposed"] and len(sizes) != 2:
        raise ValueError(mismatch(key, repr(value), "a matrix before .T"))
    if match["strides"] is not None and len(strides) != len(sizes):
        raise ValueError(mismatch(key, repr(value), "a stride for each size"))
    try:
        tensor = torch.empty(sizes, dtype=dtype, device="meta")
        tensor = tensor.t() if match["transposed"] else tensor.new_empty_strided(sizes, strides or tensor.stride())
    except RuntimeError:
        raise ValueError(mismatch(key, repr(value), "fewer than 2^63 bytes")) from None
    return tensor.requires_grad_(backward and dtype.is_floating_point)


def _numbers(key: str, value: str, listed: str) -> list[int]:
    words = [each.strip() for each in listed.strip().removesuffix(",").split(",") if listed.strip()]
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,9}", each) for each in words):
        raise ValueError(mismatch(key, repr(value), "whole numbers between commas; any will do for a batch or length"))
    return list(map(int, words))


def _choices(found: str, names: Iterable[str]) -> str:
    names = list(names)
    close = difflib.get_close_matches(found, names, 1, 0.8)
    return repr(close[0]) if close else f"one of {', '.join(names)}"
