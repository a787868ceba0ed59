"""The optimizers of `cuembed.optim` as `torch.optim.Optimizer`s, for embedding tables.

    optimizer = cuembed.torch.optim.Adam(model.embedding.parameters(), lr=0.01)
    loss.backward()     # queues the output's gradient and the transpose
    optimizer.step()    # sums each named row's gradient and updates the row, in one pass

They update only the rows that were looked up, by the formulas in `cuembed.optim`, and keep float32
state. `seed` and `stochastic_rounding` say how 16-bit tables are rounded. `lr` may be a tensor on
the tables' device, whose changes a CUDA graph of `step` sees.

`Combined` makes one optimizer of a fused one and one of PyTorch's, and `split_parameters` says
which parameters each gets.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ._fused.combined import Combined, split_parameters
from ._fused.optimizer import FusedOptimizer as _FusedOptimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Combined",
    "Ftrl",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "split_parameters",
]


class SGD(_FusedOptimizer):
    """`torch.optim.SGD` on the named rows. Momentum and decay reach no other row."""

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
        super().__init__(locals())


class Adagrad(_FusedOptimizer):
    """`torch.optim.Adagrad` on the named rows. Decay reaches no other row."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__(locals())


class RowwiseAdagrad(_FusedOptimizer):
    """FBGEMM's row-wise Adagrad, with one number of state for each row."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__(locals())


class Adam(_FusedOptimizer):
    """`torch.optim.SparseAdam`, with the decoupled decay of AdamW on the named rows."""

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
        super().__init__(locals())


class RowwiseAdam(_FusedOptimizer):
    """`Adam` with one second moment for each row."""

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
        super().__init__(locals())


class Ftrl(_FusedOptimizer):
    """Keras's FTRL-Proximal. A new `lr` rescales each row at its next update."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        seed: int = 0,
        stochastic_rounding: bool = True,
    ) -> None:
        super().__init__(locals())
