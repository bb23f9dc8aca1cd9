"""Writing small simt kernels, and running them on the emulator."""

import numpy as np
import pytest

from test.lowering.simt_writing import (
    BUFFER,
    TENSOR_MAP,
    Number,
    branch,
    build,
    constant,
    emit,
    scalar,
    vector,
    write_kernel,
)
from trilith._emulator import HazardError, Statistics, TensorMap, load
from trilith.dialect import simt
from trilith.dialect.mlir import ir


def run_ir(source, *arguments, blocks=1):
    (kernel,) = load(source).values()
    statistics = Statistics()
    kernel.run(blocks, [bytes_of(each) if isinstance(each, np.ndarray) else each for each in arguments], statistics)
    return statistics


def run(body, *arguments, target="sm_90a", threads=128, shared_bytes=16384, blocks=1):
    kinds = {np.ndarray: BUFFER, TensorMap: TENSOR_MAP, int: "i32"}
    types = [kinds[type(argument)] for argument in arguments]
    body.__name__ = "body"  # A lambda's own name is not one that a kernel may have.
    source = write_kernel(body, target, types, threads=threads, shared_bytes=shared_bytes)
    return run_ir(source, *arguments, blocks=blocks)


def verdict(body, *arguments, **options):
    """The kind of the kernel's first hazard; None if it has none."""
    try:
        run(body, *arguments, **options)
    except HazardError as error:
        return error.kind
    return None


def omissions(**kinds):
    """Runs a test on a correct kernel, and then without each named step, which must give that kind of hazard."""
    return pytest.mark.parametrize(("omitted", "kind"), [(None, None), *kinds.items()])


def bytes_of(array):
    """The same array if it is bytes already, so that a tensor map of it is known to be the same memory."""
    return array if array.dtype == np.uint8 and array.ndim == 1 else array.reshape(-1).view(np.uint8)


def thread_id():
    return emit(simt.ThreadId, result=scalar("i32"))


def number(value):
    return value if isinstance(value, Number) else constant(value)


def equal(left, right):
    return build("arith.cmpi", scalar("i1"), left, right, predicate=ir.Attribute.parse("0 : i64"))


def splat(value, count=1):
    value = number(value)
    return build("vector.broadcast", vector(count, value.type), value)


def put(value, address, words=1):
    emit(simt.SharedStore, splat(value, words), address, True)


def get(address, words=1):
    return emit(simt.SharedLoad, address, result=vector(words, "i32"))


def read(buffer, offset, count=1, element="i32", mask=True):
    return emit(simt.Load, buffer, number(offset).wide(), mask, result=vector(count, element))


def write(value, buffer, offset, mask=True):
    emit(simt.Store, value, buffer, number(offset).wide(), mask)


def barrier(threads=128, id=0):
    emit(simt.Barrier, id=id, threads=threads)


def elected(action):
    branch(emit(simt.Elect, result=scalar("i1")), action)


def start_mbarriers(counts, threads, fence=True, meet=True):
    """`counts` gives the arrivals of the mbarrier at each address."""

    def initialise():
        for address, count in counts.items():
            emit(simt.MbarrierInit, address, count=count)
        if fence:
            emit(simt.MbarrierInitFence)

    branch(thread_id() < 1, initialise)
    if meet:
        barrier(threads)
