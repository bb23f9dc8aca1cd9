"""What a model class of your own needs to serve NSA layers in SGLang. See docs/sglang.md."""

from trilith._integrations.sglang.attention import SparseAttention

__all__ = ["SparseAttention"]
