"""Lets the gradients of many tables stay in place after `zero_grad`, while `.grad` reads as None.

PyTorch takes a third of a microsecond to set and clear one `.grad`, which for a thousand tables is
a third of the step. Only a class can change how an attribute is read, and tables must stay plain
parameters. So the first time that this is needed, `Parameter.grad` becomes a property. It differs
from PyTorch's own only for a hidden gradient. Code that bypasses it finds a gradient of zeros.

The property also notes in the `SharedValue` when it hands out one of its gradients. Until then no
one else can hold one, which makes it much quicker to check that all are still in place.
"""

from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from ... import _core
from .._tables.wrapped import WrappedWeight
from .tensor import QueuedGrad

# Reads and writes what a tensor really holds.
GRAD: Any = Tensor.grad


@cache
def allow_hiding() -> None:
    read = partial(_core.read_grad, GRAD, QueuedGrad)
    for kind in (nn.Parameter, WrappedWeight):
        kind.grad = kind._grad = property(read, GRAD.__set__, GRAD.__delete__, GRAD.__doc__)
