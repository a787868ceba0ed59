"""Optimizers that update only the rows that a batch names.

    opt = cuembed.optim.Adam(table, lr=0.01)
    out, t = cuembed.forward(table, indices, offsets, mode="sum", return_transpose=True)
    opt.step(grad_output, t)

`Optimizer` describes the methods and arguments that they share. In the formulas `w` is a row and
`g` its gradient, with its duplicates summed.
"""

from collections.abc import Sequence
from typing import SupportsFloat, SupportsIndex

from . import _optimizer, _rules, _types
from ._optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "Optimizer", "RowwiseAdagrad"]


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
        rule = _rules.sgd(momentum, weight_decay)
        super().__init__(rule, table, lr, seed, stochastic_rounding, stream)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, which keeps `s` as `"<table>.sum"`.

    s += g**2;  w -= lr * g / (sqrt(s) + eps)
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        eps: float = 1e-10,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        rule = _rules.adagrad(eps)
        super().__init__(rule, table, lr, seed, stochastic_rounding, stream)


class RowwiseAdagrad(Optimizer):
    """FBGEMM's row-wise Adagrad, which keeps one `s` for each row as `"<table>.row_sum"`.

    s += mean(g**2);  w -= lr * g / (sqrt(s) + eps)
    """

    __slots__ = ()

    def __init__(
        self,
        table: _optimizer.Trainable,
        lr: SupportsFloat,
        *,
        eps: float = 1e-8,
        seed: SupportsIndex = 0,
        stochastic_rounding: bool = True,
        stream: _types.Stream | None = None,
    ) -> None:
        rule = _rules.rowwise_adagrad(eps)
        super().__init__(rule, table, lr, seed, stochastic_rounding, stream)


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
        rule = _rules.adam(betas, eps, decoupled_decay)
        super().__init__(rule, table, lr, seed, stochastic_rounding, stream)
