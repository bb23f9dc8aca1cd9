"""Composite IR of the ops that public functions build, as a release printed it, keeps its meaning in every later one.

Add to the file, and never edit it. Ops that only passes make are internal, and are not in it.
"""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import trilith
from trilith import dspark, kda, nsa
from trilith._runtime.arguments import torch_dtype
from trilith._torch.accuracy import relative_error

TEXT = (Path(__file__).parent / "saved/composite.mlir").read_text()
MODULES = {re.search(r"func.func @(\w+)", each)[1]: each for each in TEXT.split("// -----\n")}
BATCH, TOKENS = 2, 64
NSA = {"block_counts": 4, "block_size": 32, "window_size": 64, "return_block_indices": True}
KDA = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
KDA["lower_bound"] = -5.0


def append(**x):
    nsa.append_to_pages(**x, block_size=32)
    return [x[name] for name in ("key_pages", "value_pages", "pooled_keys", "pooled_values")]


def primitives(base_logits, anchor_ids, token_embedding, projection_t):
    correction = dspark.project(dspark.embed(anchor_ids, token_embedding), projection_t)
    logits = dspark.add_correction(base_logits, correction, 0)
    return dspark.stack([dspark.pick(logits, 0)]), logits


# The call that each module was printed for.
CALLS = {
    "nsa_attention": partial(nsa.parallel_nsa, **NSA),
    "nsa_compress": partial(nsa.compress, block_size=32),
    "nsa_compressed_attention": lambda key_length, **x: nsa.compressed_attention(**x, key_length=TOKENS, block_size=32),
    "nsa_select_blocks": lambda key_length, **x: nsa.select_blocks(*x.values(), TOKENS, 4, 32),
    "nsa_selected_attention": partial(nsa.selected_attention, block_size=32),
    "nsa_window_attention": partial(nsa.window_attention, window_size=64),
    "nsa_gated_combine": lambda **x: nsa.gated_combine([*x.values()][:3], [*x.values()][3:]),
    "nsa_append": append,
    "nsa_paged_attention": partial(nsa.paged_nsa, **NSA),
    "kda_chunk": partial(kda.chunk_kda, **KDA, safe_gate=True, output_final_state=True),
    "kda_pooled": lambda **x: (kda.fused_recurrent_kda(**x, **KDA)[0], x["initial_state"]),
    "kda_gate": partial(kda.fused_kda_gate, lower_bound=-5.0),
    "kda_intra_backward": partial(kda.chunk_kda_bwd_intra, safe_gate=True),
    "markov_logits": lambda projection_t, **x: dspark.markov_logits(**x, projection_t=projection_t.t()),
    "dspark_draft": lambda projection_t, **x: dspark.draft(**x, projection_t=projection_t.t()).tokens,
    "dspark_confidence": dspark.confidence,
    "dspark_schedule": dspark.schedule,
    "dspark_allocate": dspark.allocate,
    "dspark_verify": dspark.verify,
    "dspark_accept": dspark.verify_speculative,
    "dspark_primitives": primitives,
}


def inputs(module, arguments):
    """Dynamic sizes are the batch and the tokens, or else those of a sequence's two blocks."""
    generator, x = torch.Generator().manual_seed(0), {}
    for argument in arguments:
        name, sizes = argument.name, (BATCH, 1 if module in ("nsa_append", "nsa_paged_attention") else TOKENS)
        if name in ("k", "v") and module in ("nsa_compressed_attention", "nsa_select_blocks"):
            sizes = BATCH, 2
        if name.startswith("pooled") or name.endswith("pages"):
            sizes = (BATCH * 2,)
        shape = [sizes[axis] if size is None else size for axis, size in enumerate(argument.shape)]
        values = torch.randn(shape, generator=generator)
        x[name] = (values > 0 if "int" in argument.dtype else values / 4).to(torch_dtype(argument.dtype))
    exact = {
        "key_length": torch.empty(TOKENS, 0),
        "block_indices": torch.tensor([0, 1, -1, -1]).repeat(BATCH, TOKENS, 1, 1),
        "page_table": torch.arange(BATCH * 2).view(BATCH, 2),
        "lengths": torch.tensor([TOKENS, 40]),
        "ssm_state_indices": torch.tensor([1, 0]),
        "step_curve": torch.linspace(1, 0.9, 16),
        "budget": torch.tensor([3]),
    }
    return {name: exact[name].to(each.dtype) if name in exact else each for name, each in x.items()}


@pytest.mark.parametrize("module", MODULES)
def test_kept_ir_gives_the_results_of_its_call(module):
    program = trilith.compile(MODULES[module], target="sm_80")
    found = tree_leaves(program(*inputs(module, program._plan.arguments).values()))
    expected = tree_leaves(CALLS[module](**inputs(module, program._plan.arguments)))
    for result, reference in zip(found, expected, strict=True):
        if result.is_floating_point():
            assert relative_error(result, reference.view_as(result)) < 0.005
        else:
            assert torch.equal(result, reference.view_as(result))
