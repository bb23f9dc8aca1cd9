import pytest

import trilith
from trilith._integrations.transformers import layer


@pytest.fixture(autouse=True)
def _unpatch():
    """Before a test too, since the manual's pages run in the same process."""
    trilith.unpatch_transformers()
    yield
    trilith.unpatch_transformers()


@pytest.fixture
def patch(monkeypatch):
    """Makes a model's CPU tensors go through trilith's ops and run their references, where they would go round them."""

    def apply(model_type):
        monkeypatch.setattr(layer, "may_run_kernels", lambda device: True)
        trilith.patch_transformers(model_type)

    return apply
