"""SGLang keeps its options and process groups in globals, so each test runs in a fork of this process."""

import multiprocessing
import traceback

import pytest
import sglang.srt.models.registry  # noqa: F401  It imports every model, which takes seconds: once is enough.


def pytest_configure(config):
    config.addinivalue_line("markers", "short: among the few tests of the engine that .ci/run includes")


@pytest.fixture(autouse=True)
def meet_through_a_file(tmp_path, monkeypatch):
    """The ranks would otherwise meet at a port, which another process may take first."""
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", (tmp_path / "rendezvous").as_uri())


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        try:
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
            writer.send(None)
        except BaseException:
            writer.send(traceback.format_exc())

    child = context.Process(target=run)
    child.start()
    writer.close()
    try:
        failure = reader.recv()  # EOFError, if the child dies.
    finally:
        child.kill()
        child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
