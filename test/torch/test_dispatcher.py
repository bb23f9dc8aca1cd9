"""Every public op and layer, with every choice of results, by every way into torch's dispatcher, on generated kernels.

A route must give what the plain eager call gives. Other files judge that call against the reference.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from test.backends import EMULATORS, GPUS, parameter
from test.torch.public_calls import CALLS, OTHER_RESULTS, assert_all_close, place, step, tensors, trainable
from trilith._torch.registration import OPERATORS

EMULATOR, GPU = EMULATORS[1], GPUS[0]
# Packing and padding change no call's results, and `test_every_op.py` takes them through torch.compile.
MATRIX = [call for call in CALLS if not call.packed and call.name != "nsa-layer-padded"] + OTHER_RESULTS


def compiled(backend, **options):
    def wrap(function):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, fullgraph=True, **options)

    return wrap


class Function(torch.nn.Module):
    """Takes the tensors among a call's arguments, and keeps the rest."""

    def __init__(self, function, arguments):
        super().__init__()
        leaves, self.tree = tree_flatten(arguments)
        self.function, self.others = function, [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.layers = torch.nn.ModuleList(leaf for leaf in leaves if isinstance(leaf, torch.nn.Module))

    def forward(self, *given):
        given = iter(given)
        leaves = [next(given) if leaf is ... else leaf for leaf in self.others]
        return tensors(self.function(**tree_unflatten(leaves, self.tree)))


def exported(function):
    def run(**arguments):
        inputs = tuple(tensors(arguments))
        return torch.export.export(Function(function, arguments), inputs).module()(*inputs)

    return run


def under_a_function_mode(function):
    def run(**arguments):
        with BaseTorchFunctionMode():
            return function(**arguments)

    return run


def under_autocast(function):
    """float16 values survive the trip through float32 and back, so nothing may change."""

    def run(**arguments):
        widened = {name: arguments[name].float() for name in ("v", "projection_t") if name in arguments}
        with torch.autocast(tensors(arguments)[0].device.type, torch.float16):
            return function(**arguments | widened)

    return run


class Watcher(TorchDispatchMode):
    """Keeps each call of a trilith op, with copies of its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op in OPERATORS:
            self.calls.append((op, tree_map_only(torch.Tensor, lambda each: each.detach().clone(), arguments)))
        return op(*arguments, **keywords or {})


@dataclass(frozen=True)
class Route:
    name: str
    wrap: Callable
    leaf: Callable | None = None  # makes a tensor that needs a gradient; without it, autograd is off
    takes: Callable = lambda call: True
    backends: tuple = (EMULATOR, GPU)

    def __str__(self):
        return self.name


ROUTES = [
    Route("dynamo", compiled("eager", dynamic=True), backends=(EMULATOR,)),
    Route("aot_eager", compiled("aot_eager"), torch.Tensor.requires_grad_, backends=(EMULATOR,)),
    Route("inductor", compiled("inductor"), torch.Tensor.requires_grad_, backends=(GPU,)),
    Route("export", exported, takes=lambda call: "cache" not in call.arguments(1, 3)),  # which is no pytree
    Route("function-mode", under_a_function_mode),
    Route("autocast-parameters", under_autocast, torch.nn.Parameter, takes=lambda call: call.is_op),
]


def arguments_of(call, backend, leaf):
    arguments = place(call.arguments(1 if backend is EMULATOR else 2, 19), backend.device)
    return trainable(arguments, leaf) if leaf else arguments


@functools.cache
def eagerly(call, backend, trains):
    with backend.selected(), torch.set_grad_enabled(trains):
        return step(call, call.function, arguments_of(call, backend, trains and torch.Tensor.requires_grad_))


def assert_as_eagerly(found, call, backend, trains):
    expected = eagerly(call, backend, trains and call.trains)
    if call.is_op:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:  # The PyTorch ops around the kernels may have been fused.
        assert_all_close(found, expected)


@pytest.mark.parametrize(
    ("backend", "call", "route"),
    [
        parameter(each, call, route)
        for call in MATRIX
        for route in ROUTES
        if route.takes(call)
        for each in route.backends
    ],
)
def test_a_route_gives_what_the_eager_call_gives(backend, call, route):
    trains = route.leaf is not None
    with backend.selected() as run, torch.set_grad_enabled(trains):
        found = step(call, route.wrap(call.function), arguments_of(call, backend, route.leaf))
    assert backend is GPU or run.instructions
    assert_as_eagerly(found, call, backend, trains)


@pytest.mark.parametrize(("backend", "call"), [parameter(each, call) for call in MATRIX for each in (EMULATOR, GPU)])
def test_a_dispatch_mode_sees_ops_whose_kernels_pass_opcheck(backend, call):
    """The kernels keep to the schema, and their results are laid out as the fake ones are."""
    with backend.selected(), Watcher() as watcher:
        found = step(call, call.function, arguments_of(call, backend, torch.Tensor.requires_grad_))
    assert_as_eagerly(found, call, backend, True)
    assert watcher.calls
    for op, arguments in watcher.calls if call.is_op else ():  # The layers call the same ops.
        with backend.selected():
            torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
