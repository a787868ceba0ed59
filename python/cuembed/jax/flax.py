"""A Flax module for a model's tables. It needs the `flax` extra.

Train it with `cuembed.jax.value_and_grad` and `cuembed.jax.optim.Combined`, whose step takes no
longer for larger tables. `jax.grad` works too, and gives dense gradients.
"""

from ._models.linen import EmbeddingBagCollection

__all__ = ["EmbeddingBagCollection"]
