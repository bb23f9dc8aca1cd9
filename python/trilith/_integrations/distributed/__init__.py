"""The ops on DTensors: each rank calls the ordinary op on its part, and torch.distributed moves what they share."""
