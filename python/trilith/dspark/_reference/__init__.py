"""DSpark in plain PyTorch, for CPU tensors and for judging the kernels."""
