"""A strict NumPy interpreter of the simt level.

Its fragment maps, descriptors and swizzles are written from the instruction sets' definitions. It imports nothing
from the layout code, so that a mistake there cannot cancel itself here.
"""

from trilith._emulator.hazards import HazardError
from trilith._emulator.kernel import Kernel, load
from trilith._emulator.statistics import Statistics
from trilith._emulator.tensor_maps import TensorMap

__all__ = ["HazardError", "Kernel", "Statistics", "TensorMap", "load"]
