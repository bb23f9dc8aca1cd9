"""On Hopper a schedule may take the paper's keys at their true width, as 128 + 64."""

from test.backends import EMULATORS, GPUS, on
from test.nsa.cases import BF16, Case, train_and_judge
from trilith._runtime.overrides import overriding

FIELDS = {
    "nsa.for_sweep": {"keys": 128},
    "nsa.for_selection": {"keys": 64, "depth": 5},
    "nsa.for_sweep_gradient": {"keys": 64},
    "nsa.for_selection_gradient": {},
    "nsa.for_keys": {},
    "nsa.for_listed_keys": {"rows": 32},
}


@on(EMULATORS[0], GPUS[0])
def test_training(backend):
    case = Case(keys=200, queries=9, widths=(192, 128), block_size=64, given_lists=True, gates=("g_swa",), **BF16)
    with overriding({site: fields | {"key_width": 192} for site, fields in FIELDS.items()}):
        train_and_judge(backend, case.arguments())
