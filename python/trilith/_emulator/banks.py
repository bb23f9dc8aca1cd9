"""Bank conflicts in shared memory.

An instruction serves its lanes in fixed phases. A phase takes one pass for each distinct word in its busiest bank.
"""

import numpy as np

from trilith._emulator.values import Array

_WORD = 4
_LANES = np.arange(64)
# AMD does not document its phases. These follow the measurements that the authors of HipKittens published.
_AMD_WIDE_READ_PHASES = _LANES // 32 * 2 + np.array([0, 1, 1, 0, 1, 0, 0, 1])[_LANES % 32 // 4]


def _phases(lanes: int, size: int, writes: bool) -> tuple[Array, int]:
    """The phase of each lane, and the number of banks."""
    if lanes == 64 and not writes and size >= 8:
        return (_AMD_WIDE_READ_PHASES if size == 16 else _LANES // 32), 64
    return _LANES // (32 * _WORD // max(size, _WORD)), 32


def count_conflicts(threads: Array, addresses: Array, size: int, lanes: int, writes: bool) -> int:
    """An aligned access takes a run of banks that its first one decides, so only first words are compared."""
    phase_of, banks = _phases(lanes, size, writes)
    phases = threads // lanes * lanes + phase_of[threads % lanes]
    distinct = np.unique(phases << 32 | addresses // _WORD)
    _, phases = np.unique(distinct >> 32, return_inverse=True)
    load = np.bincount(phases * banks + distinct % banks, minlength=(phases.max() + 1) * banks)
    return int((load.reshape(-1, banks).max(axis=1) - 1).sum())
