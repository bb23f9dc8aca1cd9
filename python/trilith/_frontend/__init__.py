"""From PyTorch calls to composite IR. Only `emit` imports MLIR, and only a cache miss imports `emit`."""
