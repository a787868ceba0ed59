"""Tables under PyTorch's `DistributedDataParallel` and FSDP2."""
