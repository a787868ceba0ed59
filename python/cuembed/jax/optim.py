"""The rules of `cuembed.optim` as pure functions, which update a donated table in place.

    optimizer = cuembed.jax.optim.Adam(lr=0.01)
    state = optimizer.init(table)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(table, state, indices):
        pooled, t = cuembed.jax.embedding_bag(table, indices, mode="sum", return_transpose=True)
        return optimizer.step(table, state, jax.grad(loss)(pooled), t)

`Optimizer` describes the methods and arguments that they share.
"""

from collections.abc import Sequence
from typing import SupportsIndex

from . import _optimizer
from ._models.combined import Combined, CombinedState
from ._optimizer import Optimizer, State

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Combined",
    "CombinedState",
    "Ftrl",
    "Optimizer",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "State",
]


class SGD(Optimizer):
    """The rule of `cuembed.optim.SGD`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("SGD", locals())


class Adagrad(Optimizer):
    """The rule of `cuembed.optim.Adagrad`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("Adagrad", locals())


class RowwiseAdagrad(Optimizer):
    """The rule of `cuembed.optim.RowwiseAdagrad`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("RowwiseAdagrad", locals())


class Adam(Optimizer):
    """The rule of `cuembed.optim.Adam`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("Adam", locals())


class RowwiseAdam(Optimizer):
    """The rule of `cuembed.optim.RowwiseAdam`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("RowwiseAdam", locals())


class Ftrl(Optimizer):
    """The rule of `cuembed.optim.Ftrl`."""

    __slots__ = ()

    def __init__(
        self,
        lr: _optimizer.Rate,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__("Ftrl", locals())
