"""One of cuembed's optimizers on some parameters, with its state shown as PyTorch shows it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._ops.sparse_grad import SparseGrad
from ..._optimizer import Optimizer
from ..._rules import Rule
from ..._tables.cached import CachedTable
from .._grad import is_queued
from .._grad.queue import Queue, read, read_without_sums, scale
from .._grad.values import Layout, Sum, Term, from_sparse, stored
from .._lookup.gradients import Gradients, wide_type
from .._tables.cached import table_of
from .._tables.host_view import HostView, alone
from .._tables.sets import Aliases, BoundSet

State = dict[str, Any]

_PYTORCH_NAMES = {"momentum": "momentum_buffer"}


def state_name(kind: str) -> str:
    return _PYTORCH_NAMES.get(kind, kind)


class Settings(NamedTuple):
    """Those of a parameter group, for one update."""

    rule: Rule
    seed: int
    stochastic_rounding: bool


class Updater:
    """For one table, or for all those of a set."""

    def __init__(
        self, parameters: Sequence[Tensor], owner: BoundSet | None, settings: Settings
    ) -> None:
        self.parameters = list(parameters)
        self.owner = owner
        self.has_stepped = False
        self._aliases = owner or Aliases(parameters)
        self._settings = rule, seed, stochastic_rounding = settings
        tables = owner.set if owner else table_of(self._aliases.tables[0])
        self._optimizer = Optimizer(rule, tables, 0, seed, stochastic_rounding, None)
        # Those of a cached table may be NumPy's.
        views = {key: torch.as_tensor(view) for key, view in self._optimizer._state.items()}
        self._lr, self._seed = views["lr"], views["seed"]
        self.states: list[State] = [
            {"step": views["step"]}
            | {state_name(kind): _shown(views[f"{name}.{kind}"], table) for kind in rule.kinds}
            for name, table in self._optimizer._tables.items()
        ]

    def has_moved(self) -> bool:
        return not self._aliases.still_are(self.parameters)

    def can_take(self, settings: Settings) -> bool:
        own = self._settings
        is_alike = own.rule.kinds == settings.rule.kinds
        return is_alike and own.stochastic_rounding == settings.stochastic_rounding

    def is_shown_by(self, states: Mapping[Tensor, State]) -> bool:
        """False once the user has cleared the optimizer's `state`, or put other tensors there."""
        for parameter, own in zip(self.parameters, self.states, strict=True):
            shown = states.get(parameter, {})
            for name, tensor in own.items():
                if shown.get(name) is not tensor:
                    return False
        return True

    def step(self, settings: Settings, lr: Any, divisor: Tensor | None) -> None:
        """`divisor` is what `GradScaler` has multiplied the gradients by."""
        if settings != self._settings:
            _core.retune(self._optimizer._bound, *settings.rule[:2])
            self._seed.fill_(settings.seed)
            self._settings = settings
        # Every time: a CUDA graph may have written another, and must see a tensor's next value.
        self._lr.fill_(lr.reshape(()) if isinstance(lr, Tensor) else lr)
        self.has_stepped = True
        grads = [parameter.grad for parameter in self.parameters]
        queues = [grad._queue for grad in grads if is_queued(grad)]
        if divisor is not None:
            divisor = divisor.to(self._lr.device)
            scale(queues, torch.div, divisor)
        if len(queues) == len(grads) and (only := self._only_lookup(queues)):
            self._optimizer.step(only.grad_output, only.transposed.t)
            return
        values = iter(read(queues))
        each = [
            stored(next(values), grad._queue.layout) if is_queued(grad) else _stored(grad, divisor)
            for grad in grads
        ]
        self._optimizer.apply(each if self.owner else each[0])

    def _only_lookup(self, queues: Sequence[Queue]) -> Gradients | None:
        """The gradients of the one lookup that is all there is to apply, if there is one."""
        only = None
        for place, value in enumerate(read_without_sums(queues)):
            if type(value) is not Sum or len(value.addends) != 1:
                return None
            term = value.addends[0]
            if (
                type(term) is not Term
                or term.table_index != place
                or only not in (None, term.gradients)
            ):
                return None
            only = term.gradients
        assert only is not None
        is_fused = only.transposed.table_set is self.owner and only.transposed.unweighted is None
        return only if is_fused else None


def _shown(view: Tensor, table: object) -> Tensor:
    return HostView.of(alone(view), table) if isinstance(table, CachedTable) else alone(view)


def _stored(grad: Tensor, divisor: Tensor | None) -> SparseGrad | Tensor:
    if grad.is_sparse:
        rows = from_sparse(grad, Layout(grad.shape, grad.dtype, grad.device))
        if divisor is not None:
            rows.values.div_(divisor)
        return rows.stored(len(grad))
    values = grad.to_dense()
    return values if divisor is None else values.to(wide_type(values.dtype)) / divisor


def copy_state(target: State, source: Mapping[str, Any]) -> None:
    """What `source` lacks starts from zero."""
    with torch.no_grad():
        for name, own in target.items():
            given = source.get(name)
            own.copy_(torch.as_tensor(0 if given is None else given).to_dense())
