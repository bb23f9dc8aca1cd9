"""Serving through SGLang. Of these modules, only those named `steps` import without it.

`nsa` adds an attention backend and a model. `linear` and `dspark` stand in for SGLang's own kernels.
"""

BACKEND = "trilith"  # as `--attention-backend` and `--linear-attn-backend` take it
