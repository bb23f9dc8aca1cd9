"""Drops each barrier, fence, wait and signal of the real kernels in turn, and expects the emulator to report it.

A drop that goes unreported has one of three causes: the inputs never reach the op or never reuse its slot, and should
grow; the emulator is blind to it, which is a bug; or another op does its work. Only the last belongs in `SPARE`.
"""

import re
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain, pairwise, product

import pytest
import torch

import trilith
from trilith._emulator import HazardError, Kernel, Statistics
from trilith._emulator.program import Region
from trilith._runtime.overrides import overriding
from trilith.dialect.targets import TARGETS
from trilith.dspark import markov_logits
from trilith.kda import chunk_kda
from trilith.nsa import PagedCache, parallel_nsa

# A kernel without its grid_wait is still right, since the launcher then does not start it early.
SYNCHRONISING = re.compile(r"simt\.(?!grid_wait|schedule_barrier)\w*(barrier|fence|wait|commit|arrive|expect|raise)")


def halves(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


def nsa(keys, queries=20):
    """Forward and backward, for a few queries at the end of a sequence."""
    q, k, gate = halves(1, queries, 16, 64), halves(1, keys, 1, 64), halves(1, queries, 16)
    inputs = q.requires_grad_(), k.requires_grad_(), k, gate, gate, gate
    parallel_nsa(*inputs, block_counts=6, block_size=64, window_size=400).sum().backward()


def nsa_step(keys, new):
    """60 keys leave rings part empty. Five tokens get one split each, and two lists. 8400 keys rank in steps."""
    cache, gate = PagedCache(1, keys, 1, 64, block_size=2, dtype=torch.float16), halves(1, new, 16)
    for tensor in cache.tensors[:4]:
        tensor.zero_()
    cache.lengths += keys - new
    cache.append(halves(1, new, 1, 64), halves(1, new, 1, 64))
    cache.attend(halves(1, new, 16, 64), gate, gate, gate, block_counts=12, window_size=1100)


def markov(rank):
    markov_logits(halves(5, 1024), torch.arange(5), halves(8, rank), halves(rank, 1024))


def kda_in_one_launch(chunks):
    """Of the three teams that prepare, one takes a second chunk. Each of the scan's rings is then used again too."""
    x, beta = halves(1, 64 * chunks, 1, 64).bfloat16(), halves(1, 64 * chunks, 1).bfloat16()
    with overriding({"kda.for_prepare": {"scans_beside": 1}}):
        chunk_kda(x / 8, x / 8, x, -x.sigmoid(), beta.sigmoid(), safe_gate=True)


# The calls of a row run the same kernels. A later one is made only for the drops that earlier ones leave unexplained.
CALLS = {
    "nsa": [partial(nsa, 700), partial(nsa, 20000)],
    "decoding": [partial(nsa_step, 60, 1), partial(nsa_step, 2200, 5), partial(nsa_step, 8400, 1)],
    "markov": [partial(markov, 64)],
    "markov in chunks": [partial(markov, 320)],
    "kda in one launch": [partial(kda_in_one_launch, 4)],
}
# These go first, except on Hopper, whose persistent kernels reuse a slot only after several tiles of queries.
LIGHT_CALLS = {"nsa": [partial(nsa, keys, queries=4) for keys in (64, 700, 20000)]}
# Decoding gathers by cp.async on Hopper too, the row "nsa" has sm_75's staged rings, and only Hopper has flags.
LEFT_OUT = [("decoding", "sm_90a"), ("decoding", "sm_75")]
LEFT_OUT += [("kda in one launch", name) for name, target in TARGETS.items() if not target.flags]

# By row of CALLS, target and kernel: the most ops of each kind that are known to be spare.
SPARE = [
    # `tile-synchronize` does not see that a loop's last iteration skips its gathers, and so leaves their list alone.
    ("decoding sm_80 *", {"barrier": 1}),
    # The rings of K and V are used once, so nothing waits for them to be empty again.
    ("nsa sm_90a *_dkv", {"mbarrier_wait": 2, "mbarrier_arrive": 2}),
    # K and V are copied and waited for together, so either commit and either wait does for both.
    ("nsa sm_80 *_dkv", {"async_commit": 2, "async_wait": 2}),
    ("nsa gfx950 *_dkv", {"load_wait": 2}),
    # The output gradients are copied before the queries and used after them, so they have landed by then.
    ("nsa sm_80 *_dkv", {"async_commit": 1, "async_wait": 1, "barrier": 1}),
    ("nsa gfx950 nsa_compressed_dkv", {"load_wait": 1, "barrier": 1}),
    ("nsa gfx950 nsa_window_dkv", {"load_wait": 1, "barrier": 1}),
    # `tile-synchronize` does not tell a ring's slots apart, nor see that two stores come from the same threads.
    ("nsa gfx950 nsa_selected_dkv", {"barrier": 1}),
    ("nsa sm_75 nsa_local", {"warp_barrier": 2}),
    ("markov in chunks sm_80 *", {"barrier": 1}),
    ("markov in chunks gfx950 *", {"barrier": 2, "warp_barrier": 1}),
    # The projection's copies are waited for at once, and those of the base logits with them.
    ("markov in chunks sm_80 *", {"async_commit": 1, "async_wait": 1}),
    ("markov in chunks gfx950 *", {"load_wait": 1}),
    # The thread that initialises a team's mbarriers starts its copies, and others wait only after a later barrier.
    ("kda in one launch *", {"team_barrier": 1}),
    # `tile-synchronize` does not see that each thread overwrites only the rows that it has read.
    ("kda in one launch *", {"warp_barrier": 8}),
]


def launches_of(call, target, monkeypatch, wanted):
    """For each kernel, the grid of each launch and its arguments as they were before it ran.

    If some kernels are `wanted`, none runs after the last of them.
    """
    launches, run = defaultdict(list), Kernel.run

    def record(kernel, blocks, arguments, statistics):
        if not wanted or not wanted.issubset(launches):
            launches[kernel].append((blocks, deepcopy(arguments)))
            run(kernel, blocks, arguments, statistics)

    with monkeypatch.context() as patch, trilith.emulate(target):
        patch.setattr(Kernel, "run", record)
        call()
    return launches


def without(program, *dropped):
    """The fences and waits of wgmma hand on their operands, which here take the place of their results."""
    stand_ins = {
        result: operand for node in dropped for result, operand in zip(node.results, node.operands, strict=False)
    }

    def renamed(slots):
        return [stand_ins.get(slot, slot) for slot in slots]

    def rebuilt(node):
        if not node.regions and stand_ins.keys().isdisjoint(node.operands):
            return node
        return replace(node, operands=renamed(node.operands), regions=[*map(copy, node.regions)])

    def copy(region):
        nodes = [rebuilt(node) for node in region.nodes if node not in dropped]
        return Region(region.arguments, nodes, renamed(region.yielded))

    return replace(program, body=copy(program.body), registers=list(program.registers))


def is_reported(program, launches):
    kernel = Kernel(program)
    try:
        for blocks, arguments in launches:
            kernel.run(blocks, deepcopy(arguments), Statistics())
    except HazardError:
        return True
    return False


def release_barriers(program):
    """The warp barriers that let one lane signal for its warp.

    Each signal has its own. But a producer waits for its rings in turn, so the barrier of one release often does for
    another ring's too. They are therefore dropped all together, and not one at a time.
    """
    nodes = [node for node in program.body.walk() if node.name.startswith("simt.") and node.name != "simt.elect"]
    pattern = "simt.warp_barrier", "simt.mbarrier_arrive"
    return [node for node, following in pairwise(nodes) if (node.name, following.name) == pattern]


def drops_of(program):
    together = release_barriers(program)
    nodes = [node for node in program.body.walk() if SYNCHRONISING.fullmatch(node.name)]
    return [[node] for node in nodes if node not in together] + ([together] if together else [])


def unexplained(drops, name):
    spare = sum((Counter(counts) for pattern, counts in SPARE if fnmatch(name, pattern)), Counter())
    excess = Counter(first.name.removeprefix("simt.") for first, *_ in drops) - spare
    return [f"{name}: {first.site}" for first, *_ in drops if excess[first.name.removeprefix("simt.")]]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "target"), [each for each in product(CALLS, TARGETS) if each not in LEFT_OUT])
def test_every_drop_is_reported(row, target, monkeypatch):
    if row in ("nsa", "kda in one launch"):  # With one workgroup, a few tokens make it reuse its slots.
        monkeypatch.setattr("trilith._runtime.program.EMULATED_MULTIPROCESSORS", 1)
    unreported, faults = {}, {}
    light = [] if TARGETS[target].warpgroup_mma else LIGHT_CALLS.get(row, [])
    for call in light + CALLS[row]:
        wanted = {kernel for kernel, found in faults.items() if found}
        for kernel, launches in launches_of(call, target, monkeypatch, wanted).items():
            program = kernel._program
            drops = unreported.setdefault(kernel, drops_of(program))
            if drops and faults.get(kernel, True):
                assert not is_reported(without(program), launches)
                unreported[kernel] = [drop for drop in drops if not is_reported(without(program, *drop), launches)]
                faults[kernel] = unexplained(unreported[kernel], f"{row} {target} {program.name}")
        if not any(faults.values()):
            break
    assert faults, "no kernel synchronizes"
    report = "\n".join(chain(*faults.values()))
    assert not report, report
