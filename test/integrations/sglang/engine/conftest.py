"""SGLang keeps its options and process groups in globals, so each test runs in a fork of this process."""

import multiprocessing
import traceback

import pytest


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
