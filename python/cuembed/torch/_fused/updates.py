"""Runs a `cuembed.optim` optimizer on parameters, and exposes its state as PyTorch's do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._ops.sparse_grad import SparseGrad
from ..._optim.optimizer import Optimizer
from ..._optim.rules import Rule, StateArray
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


def state_arrays(rule: Rule) -> dict[str, StateArray]:
    """By the names that they have in a PyTorch optimizer's `state`."""
    return {_PYTORCH_NAMES.get(array.name, array.name): array for array in rule.state_arrays()}


def initial_state(rule: Rule) -> State:
    return {name: array.initial_value for name, array in state_arrays(rule).items()}


class Settings(NamedTuple):
    """What one update takes from its parameter group, apart from the rate."""

    rule: Rule
    seed: int
    stochastic_rounding: bool


class Updater:
    """Updates one table, or all the tables of a table set, and holds their state."""

    def __init__(
        self, parameters: Sequence[Tensor], table_set: BoundSet | None, settings: Settings
    ) -> None:
        self.parameters = list(parameters)
        self.table_set = table_set
        self.has_stepped = False
        self._aliases = table_set or Aliases(parameters)
        self._settings = rule, seed, stochastic_rounding = settings
        tables = table_set.set if table_set else table_of(self._aliases.tables[0])
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        arguments = {"table": tables, "lr": 0, "stream": None, **rounding, **rule.options()}
        self._optimizer, self._arrays = Optimizer(rule.name, arguments), state_arrays(rule)
        # A cached table's state may be in NumPy arrays.
        views = {key: torch.as_tensor(view) for key, view in self._optimizer._state.items()}
        self._lr, self._seed = views["lr"], views["seed"]
        self.states: list[State] = [
            {"step": views["step"]}
            | {key: _exposed(views[f"{name}.{a.name}"], table) for key, a in self._arrays.items()}
            for name, table in self._optimizer._tables.items()
        ]

    def has_moved(self) -> bool:
        return not self._aliases.still_are(self.parameters)

    def can_take(self, settings: Settings) -> bool:
        """Whether it can switch to these settings and keep its state arrays."""
        own, rule = self._settings, settings.rule
        is_alike = own.rule == rule or self._arrays.keys() == state_arrays(rule).keys()
        return is_alike and own.stochastic_rounding == settings.stochastic_rounding

    def is_exposed_by(self, states: Mapping[Tensor, State]) -> bool:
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
            _core.retune(self._optimizer._bound, *settings.rule)
            self._seed.fill_(settings.seed)
            self._settings = settings
        # The rate is written in every step. A graph's replay may have overwritten it, and a graph
        # that is being captured must record the copy from a rate that is a tensor.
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
        self._optimizer.apply(each if self.table_set else each[0])

    def _only_lookup(self, queues: Sequence[Queue]) -> Gradients | None:
        """If the queues hold one lookup's gradients and nothing else, the step can be fused."""
        only = None
        for index, value in enumerate(read_without_sums(queues)):
            if type(value) is not Sum or len(value.addends) != 1:
                return None
            term = value.addends[0]
            if (
                type(term) is not Term
                or term.table_index != index
                or only not in (None, term.gradients)
            ):
                return None
            only = term.gradients
        assert only is not None
        is_fused = (
            only.transposed.table_set is self.table_set and only.transposed.unweighted is None
        )
        return only if is_fused else None


def _exposed(view: Tensor, table: object) -> Tensor:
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
    """Copies tensors or numbers. What `source` lacks is left as it is."""
    with torch.no_grad():
        for name, own in target.items():
            if isinstance(given := source.get(name), int | float):
                own.fill_(given)
            elif given is not None:
                own.copy_(torch.as_tensor(given).to_dense())
