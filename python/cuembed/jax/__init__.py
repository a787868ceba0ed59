"""Embedding lookups inside JAX programs, on the CPU and the GPU, through XLA's FFI.

    pooled = cuembed.jax.embedding_bag(table, indices, offsets, mode="mean")

It works under `jit`, `grad`, `vmap` and `scan`. `optim` updates only the rows that a batch names.
A `TableSet` does both for many tables at once, and `cuembed.jax.flax` has a Flax module for one.
"""

from . import optim
from ._calls import Transposed
from ._lookup import embedding_bag
from ._models.grads import LookupGrad, value_and_grad
from ._table_set import TableSet

__all__ = ["LookupGrad", "TableSet", "Transposed", "embedding_bag", "optim", "value_and_grad"]
