"""NSA's passes on composite IR, in their order."""

from trilith.passes.nsa.decompose import Decompose
from trilith.passes.nsa.fuse_forced import FuseForced
from trilith.passes.nsa.fuse_gates import FuseGates
from trilith.passes.nsa.fuse_ranking import FuseRanking
from trilith.passes.nsa.training import FuseGateGradients, MarkDistinct

BEFORE_DIFFERENTIATION = (MarkDistinct(),)
BEFORE_CSE = (Decompose(),)
AFTER_CSE = FuseGates(), FuseRanking(), FuseForced(), FuseGateGradients()
