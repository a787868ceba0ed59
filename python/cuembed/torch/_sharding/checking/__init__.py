"""What `cuembed.torch.check_sharding` runs."""
