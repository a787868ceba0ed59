"""Autograd for lookups, and the operators that `torch.compile` and `torch.export` record."""
