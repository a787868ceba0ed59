"""Lets the gradients of many tables stay in place after `zero_grad`, while `.grad` reads as None.

PyTorch takes a third of a microsecond to set and clear one `.grad`, which for a thousand tables is
a third of the step. Only a class can change how an attribute is read, and tables must stay plain
parameters. So the first time that this is needed, `Parameter.grad` becomes a property. It differs
from PyTorch's own only for a hidden gradient. Code that bypasses it finds a gradient of zeros.
"""

from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from ... import _core
from .._tables.cached import CachedWeight
from .tensor import QueuedGrad

# Reads and writes what a tensor really holds.
GRAD: Any = Tensor.grad


@cache
def allow_hiding() -> None:
    read = partial(_core.attribute_unless, GRAD, QueuedGrad, ("_queue", "shared", "is_hidden"))
    for kind in (nn.Parameter, CachedWeight):
        kind.grad = property(read, GRAD.__set__, GRAD.__delete__, GRAD.__doc__)
