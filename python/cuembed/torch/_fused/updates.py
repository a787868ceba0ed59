"""Runs a `cuembed.optim` optimizer on parameters, and exposes its state as PyTorch's do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ... import _core
from ..._frameworks import FRAMEWORKS
from ..._ops.sparse_grad import SparseGrad
from ..._optim.optimizer import Optimizer, stored_fields
from ..._optim.rules import Rule, StateArray
from ..._table_set import TableSet
from ..._tables.cached import CachedTable
from ..._tables.dynamic import DynamicTable
from .._grad import is_queued
from .._grad.queue import common_lookups, read, read_without_sums
from .._grad.set_grads import SetGrads
from .._grad.values import Layout, from_sparse, stored
from .._lookup.accumulation import combined
from .._lookup.gradients import Gradients, is_capturing, wide_type
from .._tables.host_view import HostView, alone
from .._tables.sets import Aliases, BoundSet, inners
from .._tables.wrapped import table_of
from .by_id import LiveArray, is_live, live_arrays, write_by_id
from .state_view import StateView

State = dict[str, Any]
# For each table of a lookup, its number among an `Updater`'s, or -1 if it is not to be updated.
Members = tuple[int, ...]

_MOST_SELECTIONS = 32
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


class _Optimizer(Optimizer):
    __slots__ = ()
    _counts_each_table = True


class Updater:
    """Holds the state of one or more tables, and updates those of one lookup together."""

    def __init__(self, parameters: Sequence[Tensor], settings: Settings) -> None:
        self.parameters = tuple(parameters)
        self.numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self.device = parameters[0].device
        self._aliases = Aliases(parameters)
        self._settings = rule, seed, stochastic_rounding = settings
        self._seed_in_use = seed
        self._lr_in_use: float | None = None
        self._was_captured = False
        tables = list(map(table_of, self._aliases.tables))
        table = tables[0] if len(tables) == 1 else TableSet(tables, mode="sum")
        rounding = {"seed": seed, "stochastic_rounding": stochastic_rounding}
        arguments = {"table": table, "lr": 0, "stream": None, **rounding, **rule.options()}
        self._optimizer, self._arrays = _Optimizer(rule.name, arguments), state_arrays(rule)
        # A cached table's state may be in NumPy arrays.
        views = {key: torch.as_tensor(view) for key, view in self._optimizer._state.items()}
        self._lr, self._seed = views["lr"], views["seed"]
        # Set by a `StateView` that no longer shows one of these arrays.
        self.state_has_moved = False
        self.states: list[State] = [
            {"step": StateView.of(step, self)} | self._arrays_of(name, table, views)
            for step, (name, table) in zip(
                views["step"], self._optimizer._tables.items(), strict=True
            )
        ]
        self._selections: dict[tuple[BoundSet | None, Members], _core.Tables] = {}
        dynamic = [own for own in tables if isinstance(own, DynamicTable)]
        self._has_dynamic = bool(dynamic)
        # The `id` of each table that evicts rows, and what `zero_grad` unpins if there is one.
        self.evicting = {id(own) for own in dynamic if own.max_rows}
        self.pinning: Any = table._bound if self.evicting else None

    def _arrays_of(self, name: str, table: object, views: Mapping[str, Tensor]) -> State:
        if isinstance(table, DynamicTable):
            return dict(live_arrays(self._optimizer, name, table, self._arrays))
        arrays = {key: views[f"{name}.{array.name}"] for key, array in self._arrays.items()}
        if isinstance(table, CachedTable):
            return {key: HostView.of(alone(own), table) for key, own in arrays.items()}
        return {key: StateView.of(own, self) for key, own in arrays.items()}

    def has_moved(self) -> bool:
        return self.state_has_moved or not self._aliases.still_are(self.parameters)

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

    def select(self, table_set: BoundSet | None, members: Members) -> _core.Tables:
        """The tables of an update, as the bindings take them. For a set, making them waits."""
        if (known := self._selections.get((table_set, members))) is None:
            if (
                table_set
                and sum(own is not None for own, _ in self._selections) >= _MOST_SELECTIONS
            ):
                self._selections.clear()
            bound = table_set.bound if table_set else None
            known = _core.select_tables(FRAMEWORKS, self._optimizer._bound, bound, members)
            self._selections[table_set, members] = known
        return known

    def step(self, update: "Update", settings: Settings, lr: Any, divisor: Tensor | None) -> None:
        """`divisor` is the scale of `GradScaler`, which only unqueued gradients still have."""
        bound = self._optimizer._bound
        if settings.rule != self._settings.rule:
            _core.retune(bound, *settings.rule)
        self._settings = settings
        # Each update has its own seed, so that equal rows of two tables round differently.
        if (seed := settings.seed ^ update.position) != self._seed_in_use:
            self._seed.fill_(seed)
            self._seed_in_use = seed
        self._write_rate(lr)
        if (one := _only_lookup(update)) is not None:
            tables = update.selected
            # A batch whose keys come in another order has a table set of its own.
            if one.transposed.table_set is not update.table_set:
                tables = self.select(one.transposed.table_set, update.members)
            t, pieces = one.transposed.t._bound, one.pieces
            if not pieces or not _core.scattered_step(FRAMEWORKS, bound, tables, pieces, t):
                _core.step(FRAMEWORKS, bound, tables, one.grad_output, t, None)
        else:
            self._apply(update, divisor)
        increment_version(update.parameters)
        if self._has_dynamic:
            # These are what a compiled graph saves for its backward pass.
            increment_version(inners(update.parameters))

    def _write_rate(self, lr: Any) -> None:
        # A graph records the write, so from then on a replay may overwrite the rate at any time.
        self._was_captured = self._was_captured or is_capturing(self._lr)
        if isinstance(lr, Tensor):
            self._lr.fill_(lr.reshape(()))
            self._lr_in_use = None
        elif self._was_captured or lr != self._lr_in_use:
            self._lr.fill_(lr)
            self._lr_in_use = lr

    def _apply(self, update: "Update", divisor: Tensor | None) -> None:
        bound = self._optimizer._bound
        grads = [parameter.grad for parameter in update.parameters]
        queues = [grad._queue for grad in grads if is_queued(grad)]
        values = iter(read(queues))
        for queue in queues:
            queue.check_rows()
        each = [
            stored(next(values), grad._queue.layout) if is_queued(grad) else _stored(grad, divisor)
            for grad in grads
        ]
        _core.apply(FRAMEWORKS, bound, update.selected, list(map(stored_fields, each)), None)


class Update(NamedTuple):
    """The tables of one parameter group that were looked up together, and take one update."""

    updater: Updater
    group: int
    # That of the first table among all the optimizer's parameters.
    position: int
    # In the order of `table_set`, which is None for a lone table.
    parameters: list[Tensor]
    table_set: BoundSet | None
    indices: list[int]
    members: Members
    # From `Updater.select`.
    selected: _core.Tables
    # What fills all their `.grad` at once, if anything does.
    set_grads: SetGrads | None


def _only_lookup(update: Update) -> Gradients | None:
    """If the gradients are those of lookups and nothing else, the step can be fused."""
    if update.set_grads is not None and update.set_grads.shared.is_whole:
        one = update.set_grads.shared.as_one_lookup()
    else:
        grads = [parameter.grad for parameter in update.parameters]
        if not all(map(is_queued, grads)):
            return None
        queues = [grad._queue for grad in grads]
        lookups = common_lookups(queues, read_without_sums(queues))
        one = combined(lookups) if lookups else None
    if one is None or one.transposed.unweighted is not None:
        return None
    own = one.transposed.table_set
    return one if (own and own.original()) is update.table_set else None


def _stored(grad: Tensor, divisor: Tensor | None) -> SparseGrad | Tensor:
    divisor = None if divisor is None else divisor.to(grad.device)
    if grad.is_sparse:
        rows = from_sparse(grad, Layout.of(grad))
        if divisor is not None:
            rows.values.div_(divisor)
        return rows.stored(len(grad))
    values = grad.to_dense()
    return values if divisor is None else values.to(wide_type(values.dtype)) / divisor


def copy_state(target: State, source: Mapping[str, Any]) -> None:
    """Copies tensors or numbers. What `source` lacks stays as it is, as do a table's new rows."""
    with torch.no_grad():
        if is_live(target):
            write_by_id(target, source)
        for name, own in target.items():
            if isinstance(own, LiveArray):
                continue
            if isinstance(given := source.get(name), int | float):
                own.fill_(given)
            elif given is not None:
                given = torch.as_tensor(given).to_dense()
                if own.dim() and given.dim():
                    _check_width(name, own, given)
                    own, given = own[: len(given)], given[: len(own)]
                own.copy_(given)


def _check_width(name: str, own: Tensor, given: Tensor) -> None:
    """`copy_` would repeat a single column, and so invent state for the others."""
    if own.shape[1:] != given.shape[1:]:
        raise ValueError(
            f"a table needs {name!r} of shape {tuple(own.shape)}, but its optimizer has "
            f"{tuple(given.shape)}. State cannot follow a change of width; to start it afresh, "
            "use del optimizer.state[table]"
        )
