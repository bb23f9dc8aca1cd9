"""What entering the MLIR context does to the rest of the process."""

import gc

import pytest

from trilith.dialect.context import mlir_context


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(enabled, request):
    request.addfinalizer(gc.enable)
    gc.enable() if enabled else gc.disable()
    with pytest.raises(KeyError), mlir_context():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == enabled
