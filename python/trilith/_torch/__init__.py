"""What makes an op a PyTorch op: checks, dispatch, autocast and autograd."""
