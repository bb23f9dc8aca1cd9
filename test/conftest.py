"""What every test shares: the reasons to skip, a disk cache of its run, the GPU, and a quieter garbage collector."""

import gc
import importlib.util
import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    gc.set_threshold(2_000_000)  # The emulator makes millions of objects, and few cycles.
    # xdist starts its workers later, so they inherit the variables. They fill the cores, as do the processes of tests.
    os.environ.setdefault("TRILITH_COMPILE_JOBS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("TRILITH_QUIET", "1")
    if not os.environ.get("TRILITH_CACHE_DIR"):
        directory = os.environ["TRILITH_CACHE_DIR"] = tempfile.mkdtemp(prefix="trilith-cache-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


def pytest_collection_finish():
    gc.freeze()  # No later collection need look through the modules and the tests.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """What outlives a test, such as a compiled program, mostly stays for good. So the collector looks at it once."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and torch finds none")
    if item.get_closest_marker("iree") and not has_iree():
        pytest.skip("needs iree-base-compiler, which links gfx950 code objects")


@pytest.fixture(autouse=True)
def _gpu_memory(request, tmp_path_factory):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    from test.gpu_memory import room_for

    with room_for(request.node, tmp_path_factory.getbasetemp().parent):  # which xdist's workers have in common
        yield


def has_iree():
    return importlib.util.find_spec("iree") is not None and importlib.util.find_spec("iree.compiler") is not None
