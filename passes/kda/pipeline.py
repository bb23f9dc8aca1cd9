"""KDA's passes on composite IR, in their order."""

from trilith.passes.kda.decompose import KdaDecompose
from trilith.passes.kda.fuse_inputs import KdaFuseInputs

BEFORE_DIFFERENTIATION = (KdaFuseInputs(),)
BEFORE_CSE = (KdaDecompose(),)
AFTER_CSE = (KdaFuseInputs(),)
