"""NSA's forward and backward passes, beside dense attention and FLA."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import HALF_BYTES, TRILITH, Case, Contender, Draw, Trial, Work
from bench.cases import nsa_contenders as contenders
from bench.cases.nsa_contenders import Attention
from bench.cases.nsa_problem import BLOCK, BLOCKS, ENTRY_LENGTH, STRIDE, WINDOW, Inputs, Shape, inputs
from bench.libraries import FLA
from bench.timers import COLD_L2

LEARNED_LISTS = Path("build/language_model/block_indices.pt")  # from examples/nsa_language_model.py --save-indices

_K = 1024
_LONGEST_FOR_FLASH = 64 * _K  # Beyond this only the faster dense kernel is worth its seconds.
_FLA_GROUP = 16


class Pass(NamedTuple):
    description: str
    trial: Callable[[Attention, Inputs], Trial]
    products: float  # its matrix products, and
    trips: int  # its trips over tensors like the inputs and the output, both over those of a forward pass


FORWARD = Pass("forward", contenders.forward, 1, 1)
BACKWARD = Pass("backward", contenders.backward, 2.5, 2)
STEP = Pass("forward and backward", contenders.forward_and_backward, 3.5, 3)


# The least work


def _work(shape: Shape, keys_seen: Tensor, extra_bytes: int, timed: Pass = FORWARD) -> Work:
    """`keys_seen` counts each position's keys. `extra_bytes` is what each query head moves beside its q and o."""
    widths = shape.key_width + shape.value_width
    moved = shape.tokens * ((shape.heads + shape.key_heads) * widths * HALF_BYTES + shape.heads * extra_bytes)
    flops = int(timed.products * 2 * widths * shape.heads * int(keys_seen.sum()))
    return Work(flops=shape.batch * flops, bytes=shape.batch * timed.trips * moved)


def _window_keys(shape: Shape) -> Tensor:
    return (torch.arange(shape.tokens) + 1).clamp(max=WINDOW)


def _selected_keys(shape: Shape) -> Tensor:
    positions = torch.arange(shape.tokens)
    return (positions // BLOCK).clamp(max=BLOCKS - 1) * BLOCK + positions % BLOCK + 1


def _compressed_keys(shape: Shape) -> Tensor:
    length, stride = (ENTRY_LENGTH, STRIDE) if shape.paper else (BLOCK, BLOCK)
    return ((torch.arange(shape.tokens) + 1 - length) // stride + 1).clamp(min=0)


# Block lists


def _random_lists(shape: Shape, draw: Draw) -> Tensor:
    blocks, device = -(-shape.tokens // BLOCK), draw.device
    own, numbers = (
        torch.arange(shape.tokens, device=device)[:, None, None] // BLOCK,
        torch.arange(blocks, device=device),
    )
    scores = draw.normal(1, shape.tokens, shape.key_heads, blocks, dtype=torch.float32)
    scores.masked_fill_((numbers == 0) | (numbers >= own - 1), torch.inf).masked_fill_(numbers > own, -torch.inf)
    lists = scores.topk(BLOCKS).indices.sort().values
    return lists.masked_fill(lists > own, -1)


def _local_lists(shape: Shape, draw: Draw) -> Tensor:
    """Block 0 and the latest ones."""
    own = torch.arange(shape.tokens, device=draw.device)[:, None, None] // BLOCK
    slots = torch.arange(BLOCKS, device=draw.device)
    lists = slots + (slots > 0) * (own - BLOCKS + 1).clamp(min=0)
    return lists.masked_fill(lists > own, -1).expand(1, -1, shape.key_heads, -1)


def _learned_lists(shape: Shape, draw: Draw) -> Tensor:
    lists: Tensor = torch.load(LEARNED_LISTS, map_location=draw.device)[:, : shape.tokens]
    if lists.shape != (expected := (1, shape.tokens, shape.key_heads, BLOCKS)):
        raise ValueError(f"{LEARNED_LISTS}: found shape {list(lists.shape)}, expected {list(expected)}")
    return lists


_LISTS = {"random": _random_lists, "local": _local_lists, "learned": _learned_lists}


def _selection_inputs(shape: Shape, pattern: str, draw: Draw) -> Inputs:
    x = inputs(shape, draw)
    return {name: x[name] for name in "qkv"} | {"block_indices": _LISTS[pattern](shape, draw).int().contiguous()}


# Cases


def whole_case(name: str, shape: Shape, timed: Pass, *, dense: bool = True) -> Case:
    entries = [Contender(TRILITH, partial(timed.trial, contenders.TRILITH_NSA))]
    if shape.heads // shape.key_heads >= _FLA_GROUP and not shape.paper:
        entries.append(Contender("FLA + window", partial(timed.trial, contenders.FLA_NSA), slow=True, library=FLA))
    if dense:
        entries.append(Contender("dense cuDNN", partial(timed.trial, contenders.DENSE_CUDNN)))
    if dense and shape.tokens <= _LONGEST_FOR_FLASH and shape.key_width == shape.value_width:
        entries.append(Contender("dense FlashAttention-2", partial(timed.trial, contenders.DENSE_FLASH)))
    op = f"general_nsa with entries of {ENTRY_LENGTH} every {STRIDE}" if shape.paper else "parallel_nsa"
    keys_seen = _compressed_keys(shape) + _selected_keys(shape) + _window_keys(shape)
    return Case(
        name=name,
        description=f"{op}, {timed.description}, {shape}, window {WINDOW}, {BLOCKS} blocks of {BLOCK}",
        inputs=partial(inputs, shape),
        contenders=tuple(entries),
        timers=(COLD_L2,),
        work=_work(shape, keys_seen, 3 * HALF_BYTES, timed),
        measures_memory=timed is STEP,
    )


def selection_case(name: str, shape: Shape, timed: Pass, pattern: str) -> Case:
    entries = [Contender(TRILITH, partial(timed.trial, contenders.TRILITH_SELECTION))]
    if shape.heads // shape.key_heads >= _FLA_GROUP:
        entries.append(Contender("FLA", partial(timed.trial, contenders.FLA_SELECTION), slow=True, library=FLA))
    return Case(
        name=name,
        description=f"selected_attention, {timed.description}, {shape}, {BLOCKS} {pattern} blocks of {BLOCK}",
        inputs=partial(_selection_inputs, shape, pattern),
        contenders=tuple(entries),
        timers=(COLD_L2,),
        work=_work(shape, _selected_keys(shape), torch.float32.itemsize, timed),
    )


def window_case(name: str, shape: Shape) -> Case:
    return Case(
        name=name,
        description=f"window_attention, {shape}, window {WINDOW}",
        inputs=partial(inputs, shape),
        contenders=(
            Contender(TRILITH, contenders.trilith_window),
            Contender("FlashAttention-2", partial(contenders.forward, contenders.FLASH_WINDOW)),
        ),
        timers=(COLD_L2,),
        work=_work(shape, _window_keys(shape), torch.float32.itemsize),
    )


def _cases() -> Iterator[Case]:
    usual, passes = Shape(64 * _K), (FORWARD, BACKWARD)
    for timed in passes:
        yield from (whole_case(f"nsa-{timed.description}-{size}k", Shape(size * _K), timed) for size in (64, 8))
    yield from (whole_case(f"nsa-step-{size}k", Shape(size * _K), STEP) for size in (8, 16, 32, 64, 128, 256))
    variants = {
        "128-heads": usual._replace(heads=128, key_heads=8),
        "group-4": usual._replace(key_heads=16),
        "32-8-heads": usual._replace(heads=32, key_heads=8),
        "32-4-heads": usual._replace(heads=32),
        "paper": usual._replace(key_width=192, paper=True),
    }
    for name, shape in variants.items():
        yield from (whole_case(f"nsa-{name}-{timed.description}", shape, timed) for timed in passes)
    yield whole_case("nsa-short-4x4k", Shape(4 * _K, batch=4), STEP)
    for pattern in ("random", "local", *["learned"] * LEARNED_LISTS.exists()):
        for timed in passes:
            yield selection_case(f"nsa-selection-{pattern}-{timed.description}", usual, timed, pattern)
    yield from (
        selection_case(f"nsa-32-8-local-{each.description}", variants["32-8-heads"], each, "local") for each in passes
    )
    yield window_case("nsa-window-64k", usual)
    for size in (64, 320, 640):
        yield whole_case(f"nsa-memory-{size}k", Shape(size * _K, heads=16, key_heads=1), STEP, dense=False)


CASES = tuple(_cases())
