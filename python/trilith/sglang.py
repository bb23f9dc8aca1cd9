"""What a model class of your own needs to serve NSA layers in SGLang. See docs/sglang.md."""

from trilith._integrations.sglang.nsa.attention import SparseAttention

__all__ = ["SparseAttention"]
