"""What the optimizers of `cuembed.torch.optim` share: the update, and its state."""
