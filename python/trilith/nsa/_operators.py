"""NSA's ops in `torch.ops.trilith`. Each takes its operands and then its attributes, in their declared order."""

from collections.abc import Callable

from torch import Tensor

from trilith._driver.builder import compile_call
from trilith._driver.operators import declare
from trilith._torch.operator import Fields, Operator, Results
from trilith.dialect import nsa
from trilith.nsa._reference.decoding import check_requests, new_entries


def _compile_paged(operator: Operator, fields: Fields, target: str) -> Callable[..., Results]:
    """CPU tensors cost nothing to read, so the emulator refuses the same requests as the reference."""
    program = compile_call(operator, fields, target)
    if not fields["lengths"].is_cpu:
        return program
    names = [name for name, _, _ in operator.operands(fields)]
    entry_shape = [fields[name] for name in ("entry_length", "stride") if name in fields]

    def checked(*tensors: Tensor) -> Results:
        given = dict(zip(names, tensors, strict=True))
        check_requests(tensors[0], given["key_pages"], given["page_table"], given["lengths"], given.get("cu_seqlens"))
        if "k_cmp" in given:
            packing = given.get("cu_seqlens"), given.get("cu_entries")
            new_entries(given["k"], given["k_cmp"], given["lengths"], *packing, *entry_shape)
        return program(*tensors)

    return checked


ATTENTION = declare(nsa.Attention)
ATTENTION_WITH_INDICES = declare(nsa.AttentionWithIndices)
GENERAL = declare(nsa.GeneralAttention)
COMPRESS = declare(nsa.Compress)
COMPRESSED_ATTENTION = declare(nsa.CompressedAttention)
SELECT_BLOCKS = declare(nsa.SelectBlocks)
SELECTED_ATTENTION = declare(nsa.SelectedAttention)
WINDOW_ATTENTION = declare(nsa.WindowAttention)
GATED_COMBINE = declare(nsa.GatedCombine)
ROTATE = declare(nsa.Rotate)
BRANCH_GATES = declare(nsa.BranchGates)
APPEND = declare(nsa.Append, _compile_paged)
PAGED_ATTENTION = declare(nsa.PagedAttention, _compile_paged)
GENERAL_APPEND = declare(nsa.GeneralAppend, _compile_paged)
PAGED_GENERAL_ATTENTION = declare(nsa.PagedGeneralAttention, _compile_paged)
