"""Tables under PyTorch's `DistributedDataParallel`."""
