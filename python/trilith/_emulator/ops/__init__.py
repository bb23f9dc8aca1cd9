"""What each op does. A rule runs once, when a kernel is loaded, and gives the closure that runs the op."""

from trilith._emulator.ops import arithmetic, copies, flags, matrix, memory, threads, wgmma
from trilith._emulator.ops import synchronization as synchronization

RULES = {
    name: rule
    for module in (arithmetic, copies, flags, matrix, memory, synchronization, threads, wgmma)
    for name, rule in module.RULES.items()
}
