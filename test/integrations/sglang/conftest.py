import os

# scripts/test-sglang runs that folder, in an environment that has SGLang.
collect_ignore = [] if os.environ.get("SGLANG_EXTERNAL_MODEL_PACKAGE") == "sglang_models" else ["engine"]
