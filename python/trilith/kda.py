"""Kimi Delta Attention, with the names and arguments of flash-linear-attention 0.6.0."""

__all__: list[str] = []
