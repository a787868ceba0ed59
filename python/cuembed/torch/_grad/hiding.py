"""Lets a collection's gradients stay in place after `zero_grad`, while `.grad` reads as None.

Setting and clearing each `.grad` would take a third of a step. Only a class can change how an
attribute is read, and tables must stay plain parameters. So the first time that this is needed,
`Parameter.grad` is replaced by the descriptor in bindings/runtime/hidden_grad.cpp. It differs from
PyTorch's own only for a hidden gradient. Code that bypasses it finds a gradient of zeros.

The descriptor also notes in the `SharedValue` when it hands out one of its gradients. Until then no
one else can hold one, which makes it much quicker to check that all are still in place.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from ... import _core
from .._tables.wrapped import WrappedWeight
from .tensor import QueuedGrad

# Reads and writes what a tensor really holds.
GRAD: Any = Tensor.grad


@cache
def allow_hiding() -> None:
    for kind in (nn.Parameter, WrappedWeight):
        kind.grad = kind._grad = _core.hiding_attribute(GRAD, QueuedGrad)
