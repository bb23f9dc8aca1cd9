"""Ordinary ops for IREE, which `ordinary="iree"` asks for."""
