"""What the tests of the layers share."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from test.backends import EMULATORS, GPUS
from trilith.kda import GatedDeltaNet, KimiDeltaAttention

BOTH = pytest.mark.parametrize("kind", [KimiDeltaAttention, GatedDeltaNet], ids=["kda", "gdn"])
_PRODUCTS = "mm", "addmm", "addmm_"


def make_layer(kind, **options):
    """Its narrow projections are narrow enough to be joined, and its weights survive a trip through float16."""
    torch.manual_seed(0)
    heads = {"num_heads": 1, "num_v_heads": 2} if kind is KimiDeltaAttention else {"num_heads": 4, "num_v_heads": 8}
    return kind(**{"hidden_size": 128, "expand_v": 1, "head_dim": 16, "layer_idx": 0} | heads | options).half().float()


def with_kernels(emulated):
    """Both layers on a GPU. A layer is many programs, so the emulator takes one."""
    rows = [(EMULATORS[1], emulated), (GPUS[0], KimiDeltaAttention), (GPUS[0], GatedDeltaNet)]
    marks = {"emulator": pytest.mark.slow, "gpu": pytest.mark.gpu}
    cases = [pytest.param(on, kind, marks=marks[on.kind], id=f"{kind.__name__}-{on}") for on, kind in rows]
    return pytest.mark.parametrize(("backend", "kind"), cases)


class Passes(TorchDispatchMode):
    """PyTorch's ops, but for matrix products, that touch floats with an axis of a multiple of `tokens`."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.found = tokens, []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results, name = op(*arguments, **keywords or {}), op.overloadpacket.__name__
        floats = [x for x in tree_leaves((arguments, results)) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        is_ordinary = (
            op.namespace == "aten" and not op.is_view and name not in (*_PRODUCTS, "_unsafe_view", "new_empty")
        )
        if is_ordinary and any(size % self.tokens == 0 for x in floats for size in x.shape):
            self.found.append(name)
        return results
