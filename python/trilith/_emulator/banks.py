"""Bank conflicts in shared memory.

An instruction serves its lanes in fixed phases. A phase takes one pass for each distinct word in its busiest bank.
"""

from functools import cache

import numpy as np

from trilith._emulator.values import Array

_WORD, _MOST_PHASES = 4, 8
_LANES = np.arange(64)
# AMD does not document its phases. These follow the measurements that the authors of HipKittens published.
_AMD_WIDE_READ_PHASES = _LANES // 32 * 2 + np.array([0, 1, 1, 0, 1, 0, 0, 1])[_LANES % 32 // 4]


@cache
def _phases(lanes: int, size: int, writes: bool) -> tuple[Array, int]:
    """The phase of each lane, and the number of banks."""
    if lanes == 64 and not writes and size >= 8:
        return (_AMD_WIDE_READ_PHASES if size == 16 else _LANES // 32), 64
    return _LANES // (32 * _WORD // max(size, _WORD)), 32


def count_conflicts(threads: Array, addresses: Array, size: int, lanes: int, writes: bool) -> int:
    """An aligned access takes a run of banks that its first one decides, so only first words are compared."""
    phase_of, banks = _phases(lanes, size, writes)
    phases = threads // lanes * _MOST_PHASES + phase_of[threads % lanes]
    words = np.sort(phases << 32 | addresses // _WORD)
    distinct = words[np.append(words[1:] != words[:-1], True)]
    load = np.bincount((distinct >> 32) * banks + distinct % banks, minlength=((distinct[-1] >> 32) + 1) * banks)
    passes = load.reshape(-1, banks).max(axis=1)
    return int(passes.sum()) - int(np.count_nonzero(passes))
