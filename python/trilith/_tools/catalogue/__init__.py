"""Every op, with its shapes, random inputs, reference and least work. All of the commands draw on it."""

from trilith._tools.catalogue.entry import Case, Entry, Shape
from trilith._tools.catalogue.problem import Errors, Problem, Tensors, Work
from trilith.dspark import _cases as dspark
from trilith.kda import _cases as kda
from trilith.nsa import _cases as nsa

ENTRIES = {entry.name: entry for entry in (*nsa.ENTRIES, *kda.ENTRIES, *dspark.ENTRIES)}

__all__ = ["ENTRIES", "Case", "Entry", "Errors", "Problem", "Shape", "Tensors", "Work"]
