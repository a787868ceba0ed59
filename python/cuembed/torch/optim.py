"""The optimizers of `cuembed.optim` as `torch.optim.Optimizer`s, for embedding tables.

    optimizer = cuembed.torch.optim.Adam(model.embedding.parameters(), lr=0.01)
    loss.backward()     # queues the output's gradient and the transpose
    optimizer.step()    # sums each named row's gradient and updates the row, in one pass

They update only the rows that were looked up, by the formulas in `cuembed.optim`, and keep float32
state. `seed` and `stochastic_rounding` say how 16-bit tables are rounded. `lr` may be a tensor on
the tables' device, whose changes a CUDA graph of `step` sees.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .. import _rules
from ._fused.optimizer import FusedOptimizer as _FusedOptimizer

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad"]


class SGD(_FusedOptimizer):
    """`torch.optim.SGD` on the named rows. Momentum and decay reach no other row."""

    _lacks = ("dampening", "nesterov")
    _optional_state = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        own = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, own | rounding)

    def _rule(self, group: dict[str, Any]) -> _rules.Rule:
        return _rules.sgd(group["momentum"], group["weight_decay"])


class Adagrad(_FusedOptimizer):
    """`torch.optim.Adagrad`."""

    _lacks = ("lr_decay", "weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, {"lr": lr, "eps": eps} | rounding)

    def _rule(self, group: dict[str, Any]) -> _rules.Rule:
        return _rules.adagrad(group["eps"])


class RowwiseAdagrad(_FusedOptimizer):
    """FBGEMM's row-wise Adagrad, with one number of state for each row."""

    _lacks = ("lr_decay", "weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, {"lr": lr, "eps": eps} | rounding)

    def _rule(self, group: dict[str, Any]) -> _rules.Rule:
        return _rules.rowwise_adagrad(group["eps"])


class Adam(_FusedOptimizer):
    """`torch.optim.SparseAdam`, with the decoupled decay of AdamW on the named rows."""

    _lacks = ("amsgrad", "weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_decay: float = 0.0,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        own = {"lr": lr, "betas": betas, "eps": eps, "decoupled_decay": decoupled_decay}
        super().__init__(params, own | rounding)

    def _rule(self, group: dict[str, Any]) -> _rules.Rule:
        return _rules.adam(group["betas"], group["eps"], group["decoupled_decay"])
