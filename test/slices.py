"""Tensors as slices of larger ones, with NaN all around them, and a check that an op reads those in place."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from test.backends import bits
from trilith._runtime import program


def _inside(tensor, *margins):
    """With margins of NaN on both sides of the axes from the last on."""
    whole = pad(tensor, [margin for margin in margins for _ in "ab"], value=torch.nan)
    for axis, margin in enumerate(margins, 1):
        whole = whole.narrow(-axis, margin, tensor.shape[-axis])
    return whole


def projected(tensor):
    """[B, T, ...] as one part of a wider projection. With one number a head, its rows are not aligned."""
    return _inside(tensor.flatten(2), 8 if tensor.dim() > 3 or tensor.shape[2] >= 8 else 3).view(tensor.shape)


def windowed(tensor):
    """The same, and only some of the tokens."""
    return _inside(tensor.flatten(2), 8, 3).view(tensor.shape)


def interleaved(tensor):
    """Each head beside other things, as in Qwen3-Next's projection."""
    return _inside(tensor, 8)


def time_major(tensor):
    return projected(tensor.transpose(0, 1)).transpose(0, 1)


def head_major(tensor):
    return windowed(tensor.transpose(1, 2)).transpose(1, 2)


def expanded(tensor):
    """Every sequence and token alike, as in the gradient of a sum over those."""
    return tensor[:1, :1].expand(tensor.shape)


@contextmanager
def copies():
    """Gathers the names of the arguments that the runtime has to copy."""
    names, packed = [], program.packed

    def spy(argument, tensor):
        result = packed(argument, tensor)
        names.extend([argument.name] * (result.data_ptr() != tensor.data_ptr()))
        return result

    with patch.object(program, "packed", spy):
        yield names


def assert_read_in_place(backend, op, inputs, layout, sliced, trained=True):
    """The results and the gradients have the bits of a contiguous call's, and nothing is copied.

    The `sliced` inputs get the layout, and so does the first result's gradient.
    """

    def run(arrange):
        given = backend.place(inputs)
        given |= {name: arrange(given[name]).detach().requires_grad_(trained) for name in sliced}
        with backend.selected():
            results = [each for each in tree_leaves(op(**given)) if each is not None]
            if trained:
                gradient = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1)).to(results[0])
                results += torch.autograd.grad(results[0], [given[name] for name in sliced], arrange(gradient))
        return results

    expected = run(lambda tensor: layout(tensor).contiguous())
    with copies() as copied:
        found = run(layout)
    assert copied == []
    for own, other in zip(found, expected, strict=True):
        assert own.isfinite().all() and torch.equal(bits(own), bits(other))
