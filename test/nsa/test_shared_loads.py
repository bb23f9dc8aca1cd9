"""A request's new tokens may share the loads of the compressed branch and the window."""

import pytest

from test.backends import EMULATORS, GPUS, on, parameter
from test.nsa.general_paged_cases import GeneralCase, GeneralProblem
from test.nsa.paged_cases import Case, Problem
from trilith._runtime.overrides import overriding

SHARING = {"nsa.decoding.fit": {"tuning.shared_tokens": 4}}
# Some of a request's tokens see an entry, or a tile of the window, that the others do not.
DRAFTS = Case("drafts", (1041, 17, 3, 0), new=6)
PACKED = GeneralCase("packed", (100, 40, 9, 65), new=(7, 0, 9, 1), heads=(20, 1), window=64)
MODEL = Case("model", (20001, 66), new=4, heads=(64, 4), widths=(128, 128), block_size=64, slots=16, window=512)


@pytest.mark.parametrize(
    ("backend", "case"),
    [parameter(EMULATORS[0], DRAFTS), parameter(EMULATORS[3], PACKED)]
    + [parameter(backend, case) for backend in GPUS for case in (DRAFTS, PACKED, MODEL)],
)
def test_tokens_that_share_loads_match_the_prefill(backend, case):
    problem = (GeneralProblem if isinstance(case, GeneralCase) else Problem)(case, backend.device)
    problem.caches = problem.filled(case.lengths)
    with backend.selected(), overriding(SHARING):
        results = problem.attend()
    problem.check_attention(*results)


@on(EMULATORS[0])
def test_four_tokens_load_their_entries_once(backend):
    """Other traffic grows a little, with the splits, so this asks for half of the three loads that are saved."""
    problem, loaded = Problem(Case("long", (16 * 512,), new=4)), []
    problem.caches = problem.filled(problem.case.lengths)
    for overrides in ({}, SHARING):
        with backend.selected() as run, overriding(overrides):
            problem.attend()
        loaded.append(run.bytes_loaded)
    entries = 512 * 2 * (16 + 16) * 2
    assert loaded[0] - loaded[1] > 1.5 * entries
