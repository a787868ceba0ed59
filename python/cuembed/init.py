"""Initializers whose numbers depend only on the seed, the table's name, the row and the column.

    cuembed.init.Normal(0.01).fill(table, seed=7, name="items")

So a row starts with the same bits on any device, in any shard and in a table of any size.
"""

# Pickles name the module of each class, so none of these may move.
from ._tables.initializers import Constant, Initializer, Normal, Uniform

__all__ = ["Constant", "Initializer", "Normal", "Uniform"]
