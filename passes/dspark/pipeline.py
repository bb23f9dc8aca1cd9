"""DSpark's passes on composite IR, in their order."""

from trilith.passes.dspark.decompose import DsparkDecompose
from trilith.passes.dspark.fuse_confidence import FuseConfidence
from trilith.passes.dspark.fuse_draft import DsparkFuseDraft

BEFORE_CSE = ()  # If drafts were decomposed here, two could share a step, and one could lose its last.
AFTER_CSE = DsparkDecompose(), DsparkFuseDraft(), FuseConfidence()
