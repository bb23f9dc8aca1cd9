"""All that is done only for files that an earlier release saved.

Saved programs of every version have the same kinds of parts, which `_driver/loading.py` restores. Their machine code
stays as it was compiled, so it is searched here for what a later compiler would have put in. So do their kernels for
the emulator: a field that those lack needs its default here, and `_emulator/storing.py` knows their ops' names.
"""

from collections.abc import Mapping
from typing import Any

from trilith._runtime.kernel import Kernel
from trilith.lowering.amd.races import find_races

# Version 1 of the tuned file has no digests. These schedule functions still give the kernels that it was tuned in.
UNCHANGED_SINCE_VERSION_1 = frozenset(
    {"dspark.for_markov", "nsa.for_sweep", "nsa.for_sweep_gradient", "nsa.for_selection"}
)
_RENAMED_FIELDS = {"skewed": "software_pipelined"}


def tuned_entries(stored: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of a tuned file of version 1, as version 2 has them."""
    return [
        {"site": site, "changes": {_RENAMED_FIELDS.get(name, name): value for name, value in changes.items()}}
        for site, changes in stored["winners"].items()
    ]


def has_its_first_kernels(site: str, target: str) -> bool:
    """All of gfx950's have other copies, and NSA's other loops."""
    return target != "gfx950" and site.partition("/")[0] in UNCHANGED_SINCE_VERSION_1


def may_start_early(kernel: Kernel) -> bool:
    """Whether it waits for the grids ahead of it, which older code for Hopper does not."""
    return b"griddepcontrol.wait;" in kernel._image


def refuse_races(kernel: Kernel) -> None:
    """Older AMD code may lack the waits around a direct-to-LDS load."""
    if not kernel._is_ptx and "global_load_lds" in kernel.assembly and (races := find_races(kernel.assembly)):
        found = f"code for {kernel.name} that uses a load before it arrives, in `{races[0]}`"
        raise ValueError(f"program: found {found}, expected none: compile the program again, and save that")
