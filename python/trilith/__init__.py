"""An MLIR compiler for Native Sparse Attention, Kimi Delta Attention and DSpark."""
