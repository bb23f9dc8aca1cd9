"""Kernels run in the CUDA context that torch is using: on the stand-in driver, and in a GPU's green contexts."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from test.runtime import simt_programs as programs
from test.runtime.stand_in_gpu import OnFirstGpu, OnSecondGpu
from trilith import kda, nsa
from trilith._runtime import program_from_ir

BUSY_CYCLES = 100_000_000


def caller(kind=OnFirstGpu):
    """Of a kernel with a tensor map, and with more shared memory than a launch gets by default."""
    program, x = program_from_ir(programs.drop_last_row()), torch.zeros(21, 32).half().as_subclass(kind)
    return lambda: program(x)


def test_the_current_context_stays_current(machine):
    call = caller()
    for _ in range(2):  # The context of the first call is destroyed before the later ones.
        with machine.green_context(0) as green:
            call()
            assert (machine.launch_context, machine.library.context_depth()) == (green, 1)
        call()
        assert (machine.launch_context, machine.library.context_depth()) == (machine.primary_context(0), 0)
    assert machine.variable("libraries_loaded").value == 1


def test_a_context_of_another_device_is_set_aside(machine):
    with machine.green_context(0):
        caller(OnSecondGpu)()
        assert (machine.launch_context, machine.library.context_depth()) == (machine.primary_context(1), 1)


def test_a_thread_with_no_context_takes_the_primary_one(machine):
    call = caller()
    with machine.green_context(0), ThreadPoolExecutor(1) as pool:
        call()
        pool.submit(call).result()
    assert machine.launch_context == machine.primary_context(0)


def test_a_destroyed_context_is_an_error(machine):
    call = caller()
    call()
    with machine.green_context(0) as green:
        machine.destroy(green)
        with pytest.raises(RuntimeError, match="could not find the current context's device"):
            call()
    assert len(machine.seen) == 1


@pytest.fixture
def green():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device="cuda")  # torch wants the primary context first.
    yield lambda: contexts.GreenContext.create(num_sms=32, device_id=torch.cuda.current_device())
    torch.cuda.synchronize()


@contextlib.contextmanager
def made_current(context):
    torch.cuda.synchronize()
    context.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()


@contextlib.contextmanager
def on_its_stream(context):
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        yield
        torch.cuda.current_stream().synchronize()


def pooled(x):
    return nsa.compress(x, 64)


def scanned(x):
    """Several kernels, with tensor maps, early starts and much shared memory on Hopper."""
    flags = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "lower_bound": -5.0}
    return kda.chunk_kda(x, x, x, x, x[..., 0].sigmoid(), **flags)[0]


def source():
    return torch.randn(1, 2048, 4, 128, device="cuda").half()


@pytest.mark.gpu
@pytest.mark.parametrize("op", [pooled, scanned])
@pytest.mark.parametrize("within", [made_current, on_its_stream])
def test_an_op_keeps_its_place_in_a_green_context(green, within, op):
    x, context = source(), green()
    expected, late = op(x).cpu(), torch.zeros_like(x)
    with within(context):
        for _ in range(2):  # The first round may synchronize, as it loads kernels and takes memory.
            late.zero_()
            torch.cuda._sleep(BUSY_CYCLES)
            assert torch.equal(op(late.copy_(x)).cpu(), expected)


@pytest.mark.gpu
def test_a_kernel_outlives_the_green_context_that_loaded_it(green):
    x, context = torch.randn(1, 96, 3, 40, device="cuda").half(), green()  # No other test has this kernel.
    with made_current(context):
        first = nsa.compress(x, 48).cpu()
    del context
    gc.collect()
    assert torch.equal(nsa.compress(x, 48).cpu(), first)
    torch.testing.assert_close(first, nsa.compress(x.cpu(), 48))


@pytest.mark.gpu
def test_a_graph_captures_on_the_stream_of_a_green_context(green):
    x, context, graph = source(), green(), torch.cuda.CUDAGraph()
    expected, late, stream = pooled(x), torch.zeros_like(x), context.Stream()
    with torch.cuda.graph(graph, stream=stream):
        found = pooled(late)
    with torch.cuda.stream(stream):
        late.copy_(x)
        graph.replay()
        assert torch.equal(found, expected)
    del graph
