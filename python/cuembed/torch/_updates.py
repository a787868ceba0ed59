"""One of cuembed's optimizers on some parameters, with its state shown as PyTorch shows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._optimizer import Optimizer
from .._rules import Rule
from .._sparse_grad import SparseGrad
from ._cached import table_of
from ._lookup import Gradients, wide_type
from ._queue import Queue, QueuedGrad, factors_of, from_rows
from ._sets import Aliases, BoundSet

State = dict[str, Any]

_PYTORCH_NAMES = {"momentum": "momentum_buffer"}


def state_name(kind: str) -> str:
    return _PYTORCH_NAMES.get(kind, kind)


class Updater:
    """For one table, or for all those of a set."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        owner: BoundSet | None,
        rule: Rule,
        seed: int,
        stochastic_rounding: bool,
    ) -> None:
        self.owner = owner
        self._aliases = owner or Aliases(parameters)
        self._rule = rule
        self._rounding = seed, stochastic_rounding
        tables = owner.set if owner else table_of(self._aliases.tables[0])
        self._optimizer = Optimizer(rule, tables, 0, seed, stochastic_rounding, None)
        # Those of a cached table may be NumPy's.
        views = {key: torch.as_tensor(view) for key, view in self._optimizer._state.items()}
        self._lr = views["lr"]
        self.states: list[State] = [
            {"step": views["step"]}
            | {state_name(kind): views[f"{name}.{kind}"] for kind in rule.kinds}
            for name in self._optimizer._tables
        ]

    def serves(
        self,
        parameters: Sequence[Tensor],
        owner: BoundSet | None,
        rule: Rule,
        seed: int,
        stochastic_rounding: bool,
    ) -> bool:
        """An `owner` is known to hold the parameters still."""
        return (
            self.owner is owner
            and self._rule.kinds == rule.kinds
            and self._rounding == (seed, stochastic_rounding)
            and (owner is not None or self._aliases.still_are(parameters))
        )

    def step(self, grads: Sequence[Tensor], rule: Rule, lr: Any, scale: Tensor | None) -> None:
        """`scale` is what the gradients have to be divided by."""
        if rule != self._rule:
            _core.retune(self._optimizer._bound, rule.name, rule.hyperparameters)
            self._rule = rule
        # Every time: a CUDA graph may have written another, and must see a tensor's next value.
        self._lr.fill_(lr.reshape(()) if isinstance(lr, Tensor) else lr)
        queues = [grad._queue for grad in grads if isinstance(grad, QueuedGrad)]
        if scale is not None:
            scale = scale.to(self._lr.device)
            for part in factors_of([queue for queue in queues if queue.dense is None]):
                part /= scale
        if len(queues) == len(grads) and (only := self._only_lookup(queues)):
            only.check_unchanged()
            self._optimizer.step(only.grad_output, only.sorted.t)
        else:
            stored = [_stored(grad, scale) for grad in grads]
            self._optimizer.apply(stored if self.owner else stored[0])

    def _only_lookup(self, queues: Sequence[Queue]) -> Gradients | None:
        """The gradients of the one lookup that is all there is to apply, if there is one."""
        if not queues[0].terms:
            return None
        first = queues[0].terms[0][0]
        if first.sorted.owner is not self.owner or not first.can_be_fused():
            return None
        is_all = all(queue.terms == [(first, place)] for place, queue in enumerate(queues))
        return first if is_all else None


def _stored(grad: Tensor, scale: Tensor | None) -> SparseGrad | Tensor:
    if isinstance(grad, QueuedGrad):
        grad = grad._queue.stored()
        if isinstance(grad, SparseGrad):
            return grad
    values = grad._values() if grad.is_sparse else grad
    if scale is not None:
        values = values.to(wide_type(values.dtype)) / scale
    if not grad.is_sparse:
        return values
    if grad.sparse_dim() != 1:
        raise ValueError("step: a sparse gradient must be sparse in its rows only")
    return from_rows(grad._indices()[0], values, None, len(grad))


def copy_state(target: State, source: Mapping[str, Any]) -> None:
    """What `source` lacks starts from zero."""
    with torch.no_grad():
        for name, own in target.items():
            given = source.get(name)
            own.copy_(torch.as_tensor(0 if given is None else given).to_dense())
