"""The optimizers: their rules, and the base class of `cuembed.optim`."""
