"""The stand-in GPUs, as a fixture."""

import pytest

from test.runtime.stand_in_gpu import Machine, build_driver, ensure_launcher
from trilith._runtime.targeting import gpu_target


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    ensure_launcher(folder)
    return build_driver(folder)


@pytest.fixture
def machine(library, monkeypatch):
    from trilith._runtime.gpu import open_gpu

    remembered = (open_gpu, gpu_target)
    for function in remembered:
        function.cache_clear()
    yield Machine(library, monkeypatch)
    for function in remembered:
        function.cache_clear()
