"""Which item each workgroup takes, on a chip whose workgroups go to its L2 caches in rotation."""

import numpy as np
import pytest

from test.backends import Backend
from test.lowering.small_kernels import run
from trilith.language.tiles import full, program_id
from trilith.lowering.host import ALL_NEIGHBOURS

CACHES = 8


def takers(target, items, **workgroup):
    """The workgroup that took each item."""

    def body(item, taker):
        taker.box([item, 0], [1, 1]).store(full((1, 1), program_id()))

    untaken = np.full((items, 1), -1, np.int32)
    (taker,) = run(Backend("emulator", target), body, untaken, items=items, warps=1, **workgroup)
    assert (taker >= 0).all()
    return taker[:, 0]


@pytest.mark.parametrize(
    ("items", "neighbours", "run_length"), [(5, 4, 1), (64, 4, 4), (77, 3, 3), (24, 4, 3), (83, ALL_NEIGHBOURS, 10)]
)
def test_neighbours_share_a_cache_and_start_in_order(items, neighbours, run_length):
    whole = items - items % (run_length * CACHES)
    taker = takers("gfx950", items, neighbours=neighbours)
    runs = taker[:whole].reshape(-1, CACHES, run_length)
    assert (runs % CACHES == np.arange(CACHES)[:, None]).all() and (np.diff(runs) == CACHES).all()
    assert taker[whole:].tolist() == list(range(whole, items))


def test_persistent_workgroups_keep_neighbours_together():
    taker = takers("gfx950", 64, neighbours=4, persistent=True, resident=CACHES)
    assert (taker % CACHES).tolist() == [item // 4 % CACHES for item in range(64)]


def test_one_cache_keeps_the_order():
    assert takers("sm_80", 64, neighbours=4).tolist() == list(range(64))
