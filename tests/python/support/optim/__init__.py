"""The optimizers' formulas, and checks of updates against them."""
