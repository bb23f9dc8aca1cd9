"""The turns that large tests take on a GPU."""

import fcntl

import pytest

from test.gpu_memory import turn


def is_free(folder, mode):
    with open(folder / "turn.lock") as lock:
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize("alone", [False, True])
def test_only_smaller_tests_share_a_turn(tmp_path, alone):
    with turn(tmp_path, alone):
        assert (is_free(tmp_path, fcntl.LOCK_SH), is_free(tmp_path, fcntl.LOCK_EX)) == (not alone, False)
    assert is_free(tmp_path, fcntl.LOCK_EX)
