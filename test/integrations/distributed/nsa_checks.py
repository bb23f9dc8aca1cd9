"""NSA on DTensors. Every rank runs each check."""

from dataclasses import replace

import pytest
import torch
from torch.distributed import get_world_size
from torch.distributed.tensor import Shard

from test.integrations.distributed.sharding import (
    BATCH,
    HEADS,
    TOKENS,
    WHOLE,
    assert_as_in_one_process,
    mesh,
    sharded,
    spread,
)
from test.nsa.cases import FLOATS, Case, whole_op
from trilith import nsa
from trilith._torch.accuracy import TOLERANCES
from trilith.nsa import _sharding as shared_nsa

SMALL = Case(batch=3, keys=45, heads=(8, 4), widths=(8, 4), block_size=4, slots=5, window=7, dtype=torch.float64)
PACKED = replace(SMALL, batch=1, keys=(0, 12, 1, 0, 30, 2, 0))  # 12 ends on a cut at four ranks, and 30 spans three
CASES = {
    "chosen lists": replace(SMALL, straight_through=True),
    "given lists": replace(SMALL, given_lists=True, counts=True),
    "a cached prefix": replace(SMALL, queries=13),
    "overlapping entries": replace(SMALL, entries=(4, 2)),
    "packed": PACKED,
    "packed entries": replace(PACKED, entries=(4, 2)),
}


def compare(case, *placements, **options):
    arguments = sharded(case.arguments(), FLOATS, *placements)
    assert_as_in_one_process(whole_op(arguments), arguments | {"return_block_indices": True}, **options)


def check_nsa_by_batch():
    for case in ("chosen lists", "given lists", "overlapping entries"):
        compare(CASES[case], BATCH)


def check_nsa_by_heads():
    for case in ("chosen lists", "given lists", "packed entries"):
        compare(CASES[case], HEADS)


def check_nsa_by_tokens():
    for case in CASES.values():
        compare(case, TOKENS)
    compare(replace(SMALL, keys=get_world_size()), TOKENS)  # One half of each rank's single token is empty.


def check_nsa_takes_the_largest_count_of_any_rank():
    counts = torch.full((3, 45, 4), 2)
    counts[:, -1] = 19
    arguments = replace(SMALL, block_size=2).arguments() | {"block_counts": counts, "return_block_indices": True}
    assert_as_in_one_process(nsa.parallel_nsa, sharded(arguments, [*FLOATS, "block_counts"], TOKENS))


def check_nsa_on_two_dimensions():
    for placements in [(HEADS, TOKENS), (TOKENS, BATCH), (HEADS, HEADS), (WHOLE, TOKENS)]:
        compare(SMALL, *placements)


def check_nsa_arguments_follow_the_queries():
    arguments = sharded(sharded(SMALL.arguments(), ["q"], TOKENS), ["k", "g_cmp"], HEADS)
    assert nsa.parallel_nsa(**arguments).placements == (TOKENS,)
    assert_as_in_one_process(nsa.parallel_nsa, arguments)


def check_nsa_primitives():
    def variant(q, k, v, g_cmp, g_slc, g_swa):
        pooled = nsa.compress(k, 4), nsa.compress(v, 4)
        compressed, lse = nsa.compressed_attention(q, *pooled, k.shape[1], 4)
        selected, _ = nsa.selected_attention(q, k, v, nsa.select_blocks(q, pooled[0], lse, k.shape[1], 5, 4), None, 4)
        return nsa.gated_combine([compressed, selected, nsa.window_attention(q, k, v, 7)[0]], [g_cmp, g_slc, g_swa])

    tensors = {name: each for name, each in SMALL.arguments().items() if name in FLOATS}
    for placement in (BATCH, HEADS):
        assert_as_in_one_process(variant, sharded(tensors, FLOATS, placement))
    window = {name: spread(tensors[name], TOKENS) for name in "qkv"}
    assert_as_in_one_process(nsa.window_attention, window | {"window_size": 7})


def check_nsa_rotation_and_gates():
    q = SMALL.arguments()["q"]
    for placement in (BATCH, HEADS):
        assert_as_in_one_process(nsa.rotate, {"x": spread(q, placement), "offsets": torch.arange(len(q)) * 1000})
    assert_as_in_one_process(nsa.branch_gates, {"logits": spread(q[..., :3].clone(), TOKENS)})


def check_nsa_ranks_do_equal_work():
    """Counts the pairs of a query and a key at or before it."""
    pairs, tokens = [], 8 * get_world_size()

    def counting(operator, q, k, *others):
        pairs.append(sum(range(k.shape[1] - q.shape[1] + 1, k.shape[1] + 1)))
        return call(operator, q, k, *others)

    with pytest.MonkeyPatch.context() as patch:
        call = shared_nsa.call
        patch.setattr(shared_nsa, "call", counting)
        nsa.parallel_nsa(**sharded(replace(SMALL, keys=tokens).arguments(), FLOATS, TOKENS))
    assert sum(pairs) * get_world_size() == tokens * (tokens + 1) // 2


def check_nsa_refusals():
    ranks = get_world_size()
    faults = [
        (SMALL, Shard(3), r"q: found the placement Shard\(dim=3\), expected Replicate\(\) or Shard\(dim=0\) for its"),
        (replace(SMALL, heads=(4, 1)), HEADS, f"k: found 1 heads, expected a multiple of the {ranks} ranks"),
        (replace(SMALL, keys=ranks - 1), TOKENS, f"q: found shape .* the last of {ranks} ranks holds nothing"),
        (PACKED, BATCH, "q: found a sharded batch, expected a whole one"),
        (replace(PACKED, queries=(0, 3, 1, 0, 4, 0, 0)), TOKENS, "cu_seqlens: found a pair, expected one tensor"),
        (replace(SMALL, queries=46), TOKENS, "q: found query length 46, expected at most the key length 45"),
    ]
    for case, placement, message in faults:
        with pytest.raises(ValueError, match=message):
            nsa.parallel_nsa(**sharded(case.arguments(), ["q"], placement))
    with pytest.raises(ValueError, match=r"k: found DeviceMesh.*, expected DeviceMesh.* like q"):
        nsa.parallel_nsa(**sharded(sharded(SMALL.arguments(), ["q"], HEADS), ["k"], HEADS, WHOLE))
    if mesh(2).size(1) > 1:
        with pytest.raises(ValueError, match="q: found its tokens sharded over 2 dimensions of the mesh, expected one"):
            nsa.parallel_nsa(**sharded(SMALL.arguments(), FLOATS, TOKENS, TOKENS))


def check_nsa_kernels_by_tokens():
    """The lists hold every block, so that no near-tie can set the kernels apart from the reference."""
    compare(Case(keys=35), TOKENS, target="sm_80", tolerance=TOLERANCES[torch.float16])


def check_nsa_under_torch_compile():
    for placement, whole_graph in [(HEADS, True), (TOKENS, False)]:
        compiled = torch.compile(nsa.parallel_nsa, backend="eager", fullgraph=whole_graph)
        assert_as_in_one_process(nsa.parallel_nsa, sharded(SMALL.arguments(), FLOATS, placement), on_ranks=compiled)
