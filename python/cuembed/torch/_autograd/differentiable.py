"""Autograd for group select, the jagged conversions and GEMV.

Every gradient is one of these operations again, so it can be differentiated in turn.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._private import is_transformed
from .dispatch import is_direct


def needs_grad(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def check_tensors(operation: str, **given: object) -> None:
    if is_transformed():
        raise NotImplementedError(f"{operation}: torch.func and forward mode are not supported")
    for name, value in given.items():
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise TypeError(f"{operation}: {name} has type {kind}, expected a tensor")


def define_operator(name: str, schema: str, run: Any, shapes: Any, save: Any, backward: Any) -> Any:
    """An operator for torch.compile and torch.export. Stored programs rely on its schema."""
    operator = custom_op(f"cuembed::{name}", mutates_args=(), schema=schema)(run)
    operator.register_fake(shapes)
    operator.register_autograd(backward, setup_context=save)
    return operator


def differentiable(
    name: str, schema: str, run: Any, shapes: Any, save: Any, backward: Any
) -> Callable[..., Tensor]:
    """Defines an operator that eager calls bypass, for speed. Its first two inputs are tensors."""
    operator = define_operator(name, schema, run, shapes, save, backward)

    def forward(ctx: Any, *inputs: Any) -> Any:
        save(ctx, inputs, None)
        return run(*inputs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(
        f"Cuembed{name.title().replace('_', '')}", (torch.autograd.Function,), methods
    )

    def call(*inputs: Any) -> Any:
        if not is_direct(*inputs[:2]):
            return operator(*inputs)
        return eager.apply(*inputs) if needs_grad(inputs[:2]) else run(*inputs)

    return call
