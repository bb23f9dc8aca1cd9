"""Programs from `trilith.tile` as parts of a model: updates in place, autograd, torch.compile and trilith.compile."""

import copy
from functools import cache

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, assert_close, misaligned, on, permuted, strided
from trilith import nsa, tile

ROWS = tile.TensorType(torch.float32, ["rows", 32])
EMULATOR = EMULATORS[1]
here_and_on_a_gpu = on(EMULATOR, GPUS[0], quick=True)


def shift(host, x, state):
    """Each row of the state moves one column left and takes in x. Gives the sums of pairs of the old rows."""
    pairs = tile.ceil_div(x.shape[0], 2)
    out = host.empty([pairs, 32], x.dtype)
    with host.kernel("shift", [pairs]) as (pair,):
        old = [state.box([pair * 2 + row, 0], [1, 32]).load() for row in range(2)]
        state.box([pair * 2, 0], [2, 32]).store(state.box([pair * 2, 1], [2, 32]).load())
        moved = state.box([pair * 2, 0], [2, 32])
        moved.store(moved.load() + x.box([pair * 2, 0], [2, 32]).load())
        out.box([pair, 0], [1, 32]).store(old[0] + old[1])
    return out


def shifted(x, state):
    pad = torch.nn.functional.pad
    return pad(state, (0, 0, 0, len(x) % 2)).view(-1, 2, 32).sum(1), pad(state[:, 1:], (0, 1)) + x


def swap(host, a, b):
    with host.kernel("swap", [a.shape[0]], warps=1) as (row,):
        first, second = (each.box([row, 0], [1, 32]) for each in (a, b))
        held = first.load()
        first.store(second.load())
        second.store(held)


def times(host, x, y):
    out = host.empty(x.shape, x.dtype)
    with host.kernel("times", [x.shape[0]], warps=1) as (row,):
        left, right, product = (each.box([row, 0], [1, 32]) for each in (x, y, out))
        product.store(left.load() * right.load())
    return out


@cache
def compiled(function, target):
    return tile.compile(function, ROWS, ROWS, target=target)


def pair(backend, rows=5):
    return [torch.randn(rows, 32, device=backend.device) for _ in range(2)]


def check_shift(function, x, state):
    expected, version = shifted(x, state), state._version
    torch.testing.assert_close((function(x, state), state), expected)
    assert state._version > version


def by_torch(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="inductor" if backend in GPUS else "aot_eager")


@on(*EMULATORS, *GPUS, quick=True)
def test_an_update_reads_what_other_threads_overwrite(backend):
    with backend.selected():
        check_shift(compiled(shift, backend.target), *pair(backend, 2001 if backend in GPUS else 5))


@here_and_on_a_gpu
def test_an_updated_tensor_may_have_any_layout_and_be_an_input_too(backend):
    program = compiled(shift, backend.target)
    for layout in (strided, permuted, misaligned):
        check_shift(program, *map(layout, pair(backend)))
    whole, _ = pair(backend, 6)
    check_shift(program, whole, whole)
    check_shift(program, whole[:5], whole[1:])
    check_shift(program, whole[:0], whole[:0])
    with pytest.raises(ValueError, match=r"state: found strides \[0, 1\], expected memory for each element"):
        program(whole, whole[0].expand(6, 32))


def test_a_program_may_only_update():
    program, (a, b) = compiled(swap, EMULATOR.target), pair(EMULATOR)

    def function(a, b):
        program(a, b)
        return nsa.rotate(b[None, :, None])

    assert program(a, b) is None
    for route in (program, by_torch(function, EMULATOR), trilith.compile(function, a, b, target=EMULATOR.target)):
        expected = b.clone(), a.clone()
        route(a, b)
        torch.testing.assert_close((a, b), expected)
    with pytest.raises(ValueError, match="a: found memory that b shares"):
        program(a[1:], a[:-1])


@here_and_on_a_gpu
def test_torch_compile_makes_one_graph_for_all_sizes(backend, tmp_path):
    compiled(shift, backend.target).save(tmp_path / "shift")
    program = copy.deepcopy(trilith.load(tmp_path / "shift", target=backend.target))
    function = by_torch(lambda x, state: program((2 * x) / 2, state).flatten().view(-1, 32), backend)
    check_shift(function, *pair(backend))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_shift(function, *pair(backend, 12))
    x, _ = pair(backend)
    check_shift(by_torch(lambda x, state: program(x, state), backend), x, x)


@here_and_on_a_gpu
def test_two_programs_in_an_autograd_function_train(backend):
    program = compiled(times, backend.target)

    class Times(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            context.save_for_backward(x, y)
            return program(x, y)

        @staticmethod
        def backward(context, gradient):
            return tuple(program(gradient, each) for each in reversed(context.saved_tensors))

    x, y = (each.requires_grad_() for each in pair(backend))
    for function in (Times.apply, by_torch(lambda x, y: Times.apply(x, y), backend)):
        torch.testing.assert_close(torch.autograd.grad(function(x, y).sum(), (x, y)), (y, x))


@here_and_on_a_gpu
@pytest.mark.parametrize("ordinary", [False, True])
def test_a_compiled_function_holds_the_kernels(backend, ordinary, tmp_path):
    program, product = compiled(shift, "sm_75"), compiled(times, "sm_75")

    def function(x, state):
        return program(product(x, (x / x) if ordinary else ones), state)

    x, state = pair(backend)
    ones = torch.ones_like(x)
    whole = trilith.compile(function, x, state, target=backend.target)
    whole.save(tmp_path / "whole")
    for each in (whole, trilith.load(tmp_path / "whole", target=backend.target)):
        check_shift(each, *pair(backend, 8 if ordinary else 5))
        with pytest.raises(ValueError, match="state: found memory that x shares"):
            each(x, x)
    assert whole.ir("tile").count("func.func") == 1


def test_row_wise_kernels_fuse():
    program, (x, y) = compiled(times, EMULATOR.target), pair(EMULATOR)
    whole = trilith.compile(lambda x, y: program(program(x, y), y), x, y, target=EMULATOR.target)
    torch.testing.assert_close(whole(x, y), x * y * y)
    assert len(whole.launches(x, y)) == 1


def project(host, x, w):
    out = host.empty(x.shape, x.dtype)
    batches, length, heads, _ = x.shape
    with host.kernel("project", [batches, tile.ceil_div(length, 16), heads], warps=1) as (batch, block, head):
        place = [batch, block * 16, head, 0], [1, 16, 1, 32]
        with tile.staged(w.box([0, 0], [32, 32])) as weights:
            out.box(*place).store(tile.dot(x.box(*place).load(), weights))
    return out


@on(EMULATORS[3], GPUS[0], quick=True)
def test_a_kernel_between_ops_takes_their_target_and_their_static_sizes(backend):
    types = tile.TensorType(torch.float16, ["b", "t", "h", 32]), tile.TensorType(torch.float16, [32, 32])
    program = tile.compile(project, *types, target="sm_75")

    def function(x, w, cu_seqlens, program=program):
        return nsa.rotate(program(x, w), cu_seqlens=cu_seqlens)

    x, w = backend.place((torch.randn(1, 20, 2, 32).half(), torch.randn(32, 32).half()))
    cu_seqlens = torch.tensor([0, 3, 20], device=backend.device)
    whole = trilith.compile(lambda x, w, edges: function(x, w, edges), x[:, :9], w, cu_seqlens, target=backend.target)
    assert "user.call" in whole.ir("composite") and "torch." not in whole.ir("composite")
    expected = function(x.cpu().double(), w.cpu().double(), cu_seqlens.cpu(), torch.matmul)
    assert_close(whole(x, w, cu_seqlens), expected)


ROUTES = {
    "eager": lambda function, *_: function,
    "dynamo": lambda function, *_: torch.compile(function, fullgraph=True, backend="eager"),
    "aot": lambda function, *_: by_torch(function, EMULATOR),
    "trilith": lambda function, *examples: trilith.compile(function, *examples, target=EMULATOR.target),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kernel", [times, shift])
def test_no_gradient_is_dropped(route, kernel):
    program, (x, state) = compiled(kernel, EMULATOR.target), pair(EMULATOR)
    output = ROUTES[route](lambda x, state: program(x, state), x, state)(x.requires_grad_(), state)
    for written in (output, state) if kernel is shift else (output,):
        with pytest.raises(NotImplementedError, match=r"no backward|cannot give gradients"):
            (written.sum() + x.sum()).backward(retain_graph=True)


def test_autograd_notices_that_a_tensor_it_saved_was_updated():
    x, state = pair(EMULATOR)
    product = x.clone().requires_grad_() * state
    compiled(shift, EMULATOR.target)(x, state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_an_input_that_no_op_takes_is_dynamic_unless_the_function_reads_its_size():
    product, (x, y) = compiled(times, EMULATOR.target), pair(EMULATOR, 6)

    def function(unused, measured, y):
        return product(y, y) if measured.shape[0] == 3 else y

    program = trilith.compile(function, x[:3], x[:3], y[:3], target=EMULATOR.target)
    assert torch.equal(program(x, x[:3], y), y * y)
    with pytest.raises(ValueError, match=r"^measured: "):
        program(x, x, y)
