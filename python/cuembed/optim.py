"""Optimizers that update only the rows that a batch names.

    opt = cuembed.optim.Adam(table, lr=0.01)
    out, t = cuembed.forward(table, indices, offsets, mode="sum", return_transpose=True)
    opt.step(grad_output, t)

`Optimizer` describes the methods and arguments that they share. In the formulas `w` is a row and
`g` its gradient, with its duplicates summed.
"""

from collections.abc import Sequence
from typing import SupportsFloat, SupportsIndex

from . import _types
from ._optim import optimizer as _optimizer
from ._optim.optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "Optimizer", "RowwiseAdagrad", "RowwiseAdam"]


class SGD(Optimizer):
    """`torch.optim.SGD`, on the named rows.

        g += weight_decay * w;  b = momentum * b + g;  w -= lr * b

    With a momentum it keeps `b` as `"<table>.momentum"`, and otherwise no state.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("SGD", locals())


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, on the named rows.

        g += weight_decay * w;  s += g**2;  w -= lr * g / (sqrt(s) + eps)

    It keeps `s`, which starts at `initial_accumulator_value`, as `"<table>.sum"`.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("Adagrad", locals())


class RowwiseAdagrad(Optimizer):
    """FBGEMM's row-wise Adagrad, which has one `s` for each row.

        g += weight_decay * w;  s += mean(g**2);  w -= lr * g / (sqrt(s) + eps)

    It keeps `s`, which starts at `initial_accumulator_value`, as `"<table>.row_sum"`.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("RowwiseAdagrad", locals())


class Adam(Optimizer):
    """`torch.optim.SparseAdam`, with the decoupled decay of AdamW.

        w *= 1 - lr * decoupled_decay
        m += (1 - beta1) * (g - m);  v += (1 - beta2) * (g**2 - v)
        w -= lr * sqrt(1 - beta2**step) / (1 - beta1**step) * m / (sqrt(v) + eps)

    It keeps `m` as `"<table>.exp_avg"` and `v` as `"<table>.exp_avg_sq"`. All rows share one count
    of steps.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("Adam", locals())


class RowwiseAdam(Optimizer):
    """`Adam` with one `v` for each row, and so about half the state.

        v += (1 - beta2) * (mean(g**2) - v)

    It keeps `m` as `"<table>.exp_avg"` and `v` as `"<table>.row_exp_avg_sq"`.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_decay: float = 0.0,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("RowwiseAdam", locals())


class Ftrl(Optimizer):
    """FTRL-Proximal, as Keras computes it at a learning rate power of -0.5.

        z += g - (sqrt(n + g**2) - sqrt(n)) / lr * w;  n += g**2
        w = (clip(z, -l1, l1) - z) / ((sqrt(n) + beta) / lr + 2 * l2)

    It keeps `n`, which starts at `initial_accumulator_value`, as `"<table>.accumulator"`, and `z`
    as `"<table>.linear"`. An update computes a row anew from these, so a new `lr` rescales the
    row's weights. At an `lr` of 0, a step changes no row or state.
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        super().__init__("Ftrl", locals())
