"""What each op does. A rule runs once, when a kernel is loaded, and gives the closure that runs the op."""

from trilith._emulator.ops import arithmetic, copies, matrix, memory, synchronisation, threads, wgmma

RULES = {
    name: rule
    for module in (arithmetic, copies, matrix, memory, synchronisation, threads, wgmma)
    for name, rule in module.RULES.items()
}
