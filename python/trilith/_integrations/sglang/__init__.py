"""Serving NSA through SGLang. Of these modules, only `steps` imports without it."""

BACKEND = "trilith"  # as `--attention-backend` takes it
ARCHITECTURE = "NSAForCausalLM"  # as the config.json of a checkpoint names it
