"""NSA layers, and flash-linear-attention's model of them."""

ARCHITECTURE = "NSAForCausalLM"  # as the config.json of a checkpoint names it
