"""The baseline for `markov_logits`: a thread for each logit, so that every request reads the whole projection."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trilith import tile
from trilith._runtime import current_target
from trilith.dialect.targets import find_target
from trilith.language.arithmetic import fma
from trilith.language.tiles import as_index

_WARPS = 8


def scalar_markov(base_logits: Tensor, ids: Tensor, embedding: Tensor, projection_t: Tensor) -> Callable[[], Tensor]:
    """Compiles the kernel, and binds it to these tensors."""
    is_transposed = not projection_t.is_contiguous()
    tensors = base_logits, ids, embedding, projection_t.t() if is_transposed else projection_t
    target = find_target(current_target(base_logits.device))
    (requests, vocabulary), columns = base_logits.shape, _WARPS * target.lanes

    def correct(
        host: tile.Host, base: tile.Tensor, ids: tile.Tensor, table: tile.Tensor, projection: tile.Tensor
    ) -> tile.Tensor:
        out, grid = host.empty(base.shape, base.dtype), [requests, -(-vocabulary // columns)]
        with host.kernel("scalar_markov_logits", grid, warps=_WARPS) as (request, part):
            column, previous = part * columns, as_index(ids.read(request))
            logits = tile.Variable(_wide(base.box([request, column], [1, columns]).load()))
            with tile.loop(0, embedding.shape[1], carry=[logits]) as term:
                place = ([column, term], [columns, 1]) if is_transposed else ([term, column], [1, columns])
                weights = projection.box(*place)._box.load((1, columns))  # as a row, whichever way it lies
                logits.set(fma(_wide(weights), _wide(table.read(previous, term)), logits))
            out.box([request, column], [1, columns]).store(logits)
        return out

    types = (tile.TensorType(each.dtype, each.shape) for each in tensors)
    return partial(tile.compile(correct, *types, target=target.name), *tensors)


def _wide(value: tile.Value) -> tile.Value:
    return tile.cast(value, torch.float32)
