"""NSA's ops. The reference takes the kernel's lists of blocks, which are judged by their scores."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith import nsa
from trilith._driver.padding import Padding
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import (
    Draw,
    Error,
    Errors,
    Problem,
    Tensors,
    Work,
    by_reference,
    compare,
    widened,
    with_gradients,
)
from trilith._torch.accuracy import GRADIENT_TOLERANCES, TOLERANCES, relative_error
from trilith.dialect import nsa as ops
from trilith.nsa._accuracy import selection_error
from trilith.nsa._reference import forward as reference

_GATES = ("g_cmp", "g_slc", "g_swa")
_BY_QUERY = ("q", "o", "d_o", "lists", *_GATES)
_BY_KEY = ("k", "v", "k_swa", "v_swa")
_ROWS_AT_A_TIME = 128  # The reference is dense.
_PAPER: dict[str, Any] = {"entry_length": 32, "stride": 16}


def queries_and_gates(draw: Draw, batch: int, rows: int, heads: int, width: int) -> Tensors:
    x = draw.operands(ops.Attention, {ops.B: batch, ops.TQ: rows, ops.HQ: heads, ops.K: width}, *_GATES, "q")
    return {"q": x["q"]} | {gate: x[gate].sigmoid() for gate in _GATES}


def _judge(x: Tensors, block: int, window: int, found: Tensors) -> Errors:
    """A few rows at a time, each as the last queries of the keys that they can see."""
    entries, dtype = _PAPER if "k_cmp" in x else {}, x["q"].dtype
    leaves = [name for name in x if f"d{name}" in found]
    wide, (queries, keys) = widened(x), (x[name].shape[1] for name in "qk")
    expected = {"o": torch.zeros_like(found["o"], dtype=torch.float64)}
    expected |= {f"d{name}": torch.zeros_like(wide[name]) for name in leaves}

    def attend(part: Tensors) -> Tensors:
        given: dict[str, Any] = {name: each for name, each in part.items() if name != "d_o"}
        return {"o": reference.attention(**given, block_size=block, window_size=window, **entries)[0]}

    for start in range(0, queries, _ROWS_AT_A_TIME):
        rows = slice(start, min(start + _ROWS_AT_A_TIME, queries))
        spans = dict.fromkeys(_BY_QUERY, rows) | dict.fromkeys(_BY_KEY, slice(keys - queries + rows.stop))
        part = {name: each[:, spans.get(name, slice(None))] for name, each in wide.items()}
        part["block_indices"] = found["lists"][:, rows]
        for name, each in (with_gradients(attend, leaves) if leaves else attend)(part).items():
            expected[name][:, spans.get(name.removeprefix("d"), slice(None))] += each
    pooled = x["k_cmp"] if entries else reference.compress(x["k"], block)
    choice = Error(selection_error(found["lists"], x["q"], pooled, keys, block, **entries), TOLERANCES[dtype])
    tolerances = defaultdict(lambda: GRADIENT_TOLERANCES[dtype], o=TOLERANCES[dtype])
    return compare(found, expected, tolerances) | {"lists": choice}


def _whole(x: Tensors, block: int, blocks: int, window: int, **packing: Any) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"block_counts": blocks, "block_size": block, "window_size": window, **packing, **x}
    if "k_cmp" in x:
        return nsa.general_nsa(**options, **_PAPER, return_block_indices=True)
    return nsa.parallel_nsa(**options, return_block_indices=True)


def _from_primitives(x: Tensors, block: int, blocks: int, window: int, **packing: Any) -> tuple[Tensor, Tensor]:
    q, k, v = (x[name] for name in "qkv")
    k_cmp, v_cmp = (nsa.compress(each, block, **packing) for each in (k, v))
    o_cmp, lse = nsa.compressed_attention(q, k_cmp, v_cmp, k.shape[1], block, **packing)
    lists = nsa.select_blocks(q.detach(), k_cmp.detach(), lse.detach(), k.shape[1], blocks, block, **packing)
    o_slc, _ = nsa.selected_attention(q, k, v, lists, None, block, **packing)
    o_swa, _ = nsa.window_attention(q, k, v, window, **packing)
    return nsa.gated_combine([o_cmp, o_slc, o_swa], [x[gate] for gate in _GATES]), lists


def _prefill(
    draw: Draw,
    batch: int,
    tokens: int,
    heads: int,
    groups: int,
    width: int,
    block: int,
    blocks: int,
    window: int,
    packed: int,
    form: str = "whole",
    backward: bool = False,
) -> Problem:
    stride, own = (_PAPER["stride"], ("k_cmp", "v_cmp", "k_swa", "v_swa")) if form == "paper" else (block, ())
    sizes = {
        ops.B: batch,
        ops.TK: tokens,
        ops.ENTRIES: -(-tokens // stride),
        ops.HK: groups,
        ops.K: width,
        ops.V: width,
    }
    x = queries_and_gates(draw, batch, tokens, heads, width)
    x |= draw.operands(ops.GeneralAttention, sizes, "k", "v", *own)
    operands, packing = list(x), {"cu_seqlens": draw.boundaries(batch, tokens)} if packed else {}
    op = _from_primitives if form == "primitives" else _whole

    def forward(x: Tensors) -> Tensors:
        given = {name: x[name].flatten(0, 1)[None] if packed else x[name] for name in operands}
        results = zip(("o", "lists"), op(given, block, blocks, window, **packing), strict=True)
        return {name: each.view(batch, tokens, *each.shape[2:]) for name, each in results}

    if backward:
        x["d_o"] = draw.normal(batch, tokens, heads, width)
    function = with_gradients(forward, operands) if backward else forward
    work = _work(2 * batch * heads * width, tokens, stride, block, blocks, window, fused=form == "whole")
    return Problem(partial(function, x), partial(_judge, x, block, window), work)


def _work(per_pair: int, tokens: int, stride: int, block: int, blocks: int, window: int, fused: bool) -> Work:
    """Each branch's pairs of a query and a key, times the products that a kernel forms with each pair."""

    def pairs(reach: float) -> float:
        reach = min(reach, tokens)
        return per_pair * reach * (tokens - reach / 2)

    branches = {"compressed": pairs(tokens) / stride, "selected": pairs((blocks - 0.5) * block)}
    branches["window"] = pairs(window)
    flops = {"nsa.ranked_attention": 3 * branches["compressed"], "nsa.select_blocks": branches["compressed"]}
    for branch, each in branches.items():
        op = f"nsa.{branch}_attention"
        flops |= {op: 2 * each, f"_gradient/{op}_backward": 3 * each, f"_keys/{op}_backward": 4 * each}
    if fused:  # The window's kernel takes over the forced blocks, of which only the first lies outside it.
        flops["nsa.local_attention"] = 2 * pairs(window + block)
        flops["nsa.selected_attention"] -= 2 * pairs((min(blocks, ops.FORCED_BLOCKS) - 0.5) * block)
    return Work(flops)


def _decode(
    draw: Draw, batch: int, tokens: int, heads: int, groups: int, width: int, block: int, blocks: int, window: int
) -> Problem:
    """The pages are shuffled, as a server's would be, and lack each request's last token until it is appended."""
    pages, place = -(-tokens // block), (tokens - 1) % block
    table = draw.order(batch * pages).view(batch, pages)
    lengths = torch.full((batch,), tokens, dtype=torch.int32, device=draw.device)
    stored = [draw.normal(batch * pages, block, groups, width) for _ in "kv"]
    pooled = [each.mean(1, keepdim=True) for each in stored]
    x, last = queries_and_gates(draw, batch, 1, heads, width), table[:, -1]
    new = [draw.normal(batch, 1, groups, width) for _ in "kv"]
    cache = (stored[0], stored[1], pooled[0], pooled[1], table, lengths)
    options: dict[str, Any] = {"block_counts": blocks, "block_size": block, "window_size": window}
    options |= {gate: x[gate] for gate in _GATES}

    def run() -> Tensors:
        nsa.append_to_pages(new[0], new[1], *cache, block)
        output, lists = nsa.paged_nsa(x["q"], *cache, **options, return_block_indices=True)
        return {"o": output, "lists": lists}

    def judge(found: Tensors) -> Errors:
        k, v = (
            torch.cat([each[table].flatten(1, 2)[:, : tokens - 1], token], 1)
            for each, token in zip(stored, new, strict=True)
        )
        appended = relative_error(torch.stack([each[last, place, None] for each in stored]), torch.stack(new))
        return _judge(x | {"k": k, "v": v}, block, window, found) | {"appended": Error(appended, 0)}

    selected, near = min(blocks * block, tokens), min(window, tokens)
    touched = {
        ("*append*", "*_pages"): 1 / pages,
        ("*append*", "pooled_*"): 1 / pages,
        ("*scan*", "*_pages"): 0,  # It takes them only for their number.
        ("*select*", "*_pages"): (selected + near) / tokens,
    }
    per_key = 4 * batch * heads * width
    flops = {"scan": per_key * pages, "select": per_key * (selected + near)}
    return Problem(run, judge, Work({f"nsa_decode_{name}": each for name, each in flops.items()}, touched))


def _general_decode(
    draw: Draw, batch: int, tokens: int, heads: int, groups: int, width: int, block: int, blocks: int, window: int
) -> Problem:
    """As `_decode`. The last token may complete an entry."""
    length, stride, pages = _PAPER["entry_length"], _PAPER["stride"], -(-tokens // block)
    table = draw.order(batch * pages).view(batch, pages)
    lengths = torch.full((batch,), tokens, dtype=torch.int32, device=draw.device)
    names = ("k", "v", "k_cmp", "v_cmp", "k_swa", "v_swa")
    steps = {name: 1 if name in _BY_KEY else stride for name in names}  # the tokens for each row of a page
    stored = {name: draw.normal(batch * pages, block // step, groups, width) for name, step in steps.items()}
    x = queries_and_gates(draw, batch, 1, heads, width)
    new: dict[str, Any] = {name: draw.normal(batch, 1, groups, width) for name in names}
    cache: dict[str, Any] = dict(zip(ops.GENERAL_CACHES, stored.values(), strict=True))
    cache |= {"page_table": table, "lengths": lengths} | _PAPER
    options: dict[str, Any] = {"block_counts": blocks, "block_size": block, "window_size": window} | x

    def run() -> Tensors:
        nsa.append_to_general_pages(**cache, **new)
        output, lists = nsa.paged_general_nsa(**cache, **options, return_block_indices=True)
        return {"o": output, "lists": lists}

    def judge(found: Tensors) -> Errors:
        held = {name: stored[name][table].flatten(1, 2)[:, : tokens // step] for name, step in steps.items()}
        written = [name for name in names if name in _BY_KEY or (tokens >= length and tokens % stride == 0)]
        appended = max(relative_error(held[name][:, -1:], new[name]) for name in written)
        held |= {name: held[name][:, length // stride - 1 :] for name in names if name not in _BY_KEY}
        return _judge(x | held, block, window, found) | {"appended": Error(appended, 0)}

    keys = {"scan": tokens // stride, "select": min(blocks * block, tokens), "window": min(window, tokens)}
    touched = {
        ("*append*", "*_pages"): 1 / tokens,
        ("*select*", "*_pages"): keys["select"] / tokens,
        ("*window*", "*_swa_pages"): keys["window"] / tokens,
        ("*", "key_pages"): 0,  # The others take them only for their number.
    }
    flops = {f"nsa_decode_{name}": 4 * batch * heads * width * each for name, each in keys.items()}
    return Problem(run, judge, Work(flops, touched))


def _layer_inputs(draw: Draw, batch: int, tokens: int, heads: int, width: int) -> Problem:
    def forward(x: Tensors) -> Tensors:
        gates = dict(zip(_GATES, nsa.branch_gates(x["logits"]), strict=True))
        moved = Padding.of(x["mask"]).to_the_end(x["x"].flatten(2)).view_as(x["x"])
        return gates | {"rotated": nsa.rotate(moved, offsets=x["offsets"])}

    rows = batch, tokens, heads
    x = {name: draw.normal(*rows, width) for name in ("x", "d_rotated")}
    x |= {f"d_{gate}": draw.normal(*rows) for gate in _GATES}
    x |= {"logits": draw.normal(*rows, len(_GATES)), "offsets": draw.integers(2**20, batch)}
    x["mask"] = draw.integers(4, batch, tokens)
    return by_reference(with_gradients(forward, ("x", "logits")), x, defaultdict(lambda: TOLERANCES[draw.dtype]))


_HEADS = {"heads": 64, "groups": 4, "width": 128, "block": 64, "blocks": 16, "window": 512}
_SMALL = {"batch": 1, "heads": 2, "groups": 1, "width": 64, "block": 32, "blocks": 4, "window": 64}
_PRIMITIVES = (
    "compress",
    "compressed_attention",
    "select_blocks",
    "selected_attention",
    "window_attention",
    "gated_combine",
)
_FORWARD = Entry(
    "nsa",
    "parallel_nsa",
    _prefill,
    {"batch": 1, "tokens": 16384, **_HEADS, "packed": 0},
    checked={"batch": 2, "tokens": 2100},
    emulated=_SMALL | {"tokens": 140},
    functions=("parallel_nsa",),
)


def _variant(name: str, summary: str, form: str, *functions: str) -> Entry:
    build = partial(_prefill, form=form, backward=True)
    return replace(_FORWARD, name=name, summary=f"{summary}, forward and backward", build=build, functions=functions)


ENTRIES = (
    replace(_FORWARD, in_demo=True, tuning_turn=4),
    replace(_variant("nsa-training", "parallel_nsa", "whole", "parallel_nsa"), tuning_turn=5),
    _variant("nsa-general", "general_nsa", "paper", "general_nsa"),
    _variant("nsa-primitives", "the six primitives of NSA", "primitives", *_PRIMITIVES),
    Entry(
        "nsa-inputs",
        "the layer's padding, rotate and branch_gates, forward and backward",
        _layer_inputs,
        {"batch": 1, "tokens": 32768, "heads": 64, "width": 128},
        checked={"batch": 2, "tokens": 100},
        emulated={"batch": 2, "tokens": 5, "heads": 4, "width": 64},
        functions=("rotate", "branch_gates"),
    ),
    Entry(
        "nsa-decode",
        "append_to_pages and paged_nsa",
        _decode,
        {"batch": 8, "tokens": 65536, **_HEADS},
        checked={"batch": 3, "tokens": 4096},
        emulated=_SMALL | {"batch": 2, "tokens": 320},
        functions=("append_to_pages", "paged_nsa"),
        tuning_turn=3,
    ),
    Entry(
        "nsa-general-decode",
        "append_to_general_pages and paged_general_nsa",
        _general_decode,
        {"batch": 8, "tokens": 65536, **_HEADS},
        checked={"batch": 3, "tokens": 4096},
        emulated=_SMALL | {"batch": 2, "tokens": 320},
        functions=("append_to_general_pages", "paged_general_nsa"),
    ),
)
