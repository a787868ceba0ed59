"""Decides which tables are updated together, and which `Updater` holds each one's state."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from .._grad import QueuedGrad
from .._grad.set_grads import SetGrads, have_no_grads
from .._sharding.shard import shard_of
from .._tables.sets import BoundSet
from .._tables.wrapped import DynamicWeight
from .by_id import free_waiting
from .updates import Settings, Update, Updater, copy_state

# The table set that a parameter is updated in, or None if it is updated alone, and its index there.
Membership = tuple[BoundSet | None, int]
# Returns None for a parameter that is not to be updated.
Locator = Callable[[Tensor], Membership | None]

_parameters = itemgetter("params")


class _Listed(NamedTuple):
    """A parameter, its group's number, and its position among all the optimizer's parameters."""

    parameter: Tensor
    group: int
    position: int


class _LastStep(NamedTuple):
    """What a step has found. While it holds, the next one need not look at each table."""

    # Each table's dict of state.
    states: tuple[Any, ...]
    # What the optimizer's `_containers` and those dicts held, and copies that keep that alive.
    contents: tuple[bytes, bytes]
    copies: list[Any]
    updaters: set[Updater]
    updates: list[Update]
    # The parameters that were not updated, by whether they had a gradient.
    idle: tuple[Tensor, ...]
    skipped: list[Tensor]


class Planner:
    """Its methods take the optimizer that holds it, and the `Settings` of each group."""

    def __init__(self) -> None:
        self.updaters: dict[Tensor, Updater] = {}
        # Those of them with a table that evicts rows.
        self.pinning: set[Updater] = set()
        self._last: _LastStep | None = None

    def plan_step(self, optimizer: Any, settings: Sequence[Settings]) -> list[Update]:
        """The updates of the tables that have a gradient."""
        if (last := self._last) is not None and _holds(last, optimizer, settings):
            return last.updates
        updates = self.plan(optimizer, settings, _by_gradient)
        for state in optimizer.state.values():
            free_waiting(state)
        planned = {id(parameter) for update in updates for parameter in update.parameters}
        rest = [own.parameter for own in _listed(optimizer) if id(own.parameter) not in planned]
        idle = tuple(parameter for parameter in rest if parameter.grad is None)
        skipped = [parameter for parameter in rest if parameter.grad is not None]
        containers, states = _containers(optimizer), tuple(optimizer.state.values())
        contents = _core.contents_of(containers), _core.contents_of(states)
        snapshot = states, contents, [own.copy() for own in (*containers, *states)]
        self._last = _LastStep(*snapshot, set(self.updaters.values()), updates, idle, skipped)
        return updates

    def forget_last_step(self) -> None:
        """Makes the next step look at each table, and so free the state that waits for its ids."""
        self._last = None

    def dissolve(self, updater: Updater) -> None:
        """Drops an updater. Its tables keep their state, and get a new one when they need it."""
        self._last = None
        self.pinning.discard(updater)
        for parameter in updater.parameters:
            self.updaters.pop(parameter, None)

    def plan(self, optimizer: Any, settings: Sequence[Settings], locate: Locator) -> list[Update]:
        """The updates of the parameters that `locate` finds. They get any state that they lack."""
        for updater in set(self.updaters.values()):
            if updater.has_moved() or not updater.is_exposed_by(optimizer.state):
                self.dissolve(updater)
        # By the group and the set, or the position of a lone table, and then by the index in the
        # set.
        together: dict[tuple[int, BoundSet | int], dict[int, _Listed]] = {}
        for own in _listed(optimizer):
            if (membership := locate(own.parameter)) is None:
                continue
            in_set = together.setdefault((own.group, membership[0] or own.position), {})
            if in_set.setdefault(membership[1], own) is not own:
                # The user has given this table another one's gradient.
                together[own.group, own.position] = {0: own}
        # Making room for one update can replace the updater of another, so all do that first.
        for (group, _), tables in together.items() if len(together) > 1 else ():
            self._updater(optimizer, [own.parameter for own in tables.values()], settings[group])
        updates = []
        for (group, key), tables in together.items():
            indices, table_set = sorted(tables), key if isinstance(key, BoundSet) else None
            parameters = [tables[index].parameter for index in indices]
            updater = self._updater(optimizer, parameters, settings[group])
            members = [-1] * (len(table_set.tables) if table_set else 1)
            for index, parameter in zip(indices, parameters, strict=True):
                members[index] = updater.numbers[parameter]
            selected = updater.select(table_set, tuple(members))
            facts = table_set, indices, tuple(members), selected, _set_grads_of(parameters)
            updates.append(Update(updater, group, tables[indices[0]].position, parameters, *facts))
        return updates

    def _updater(self, optimizer: Any, parameters: list[Tensor], settings: Settings) -> Updater:
        """One that holds all these. Updaters are joined but not split, so state seldom moves."""
        known = dict.fromkeys(map(self.updaters.get, parameters))
        usable = [own for own in known if own is not None and own.can_take(settings)]
        if len(known) == len(usable) == 1:
            return usable[0]
        held = list(dict.fromkeys([*parameters, *(p for own in usable for p in own.parameters)]))
        # A tensor that is made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            updater = Updater(held, settings)
            for parameter, state in zip(held, updater.states, strict=True):
                if earlier := optimizer.state.get(parameter):
                    copy_state(state, earlier)
        self._last = None
        for old in filter(None, known):
            self.dissolve(old)
        for parameter, state in zip(held, updater.states, strict=True):
            optimizer.state[parameter] = optimizer.state.get(parameter, {}) | state
            self.updaters[parameter] = updater
            if isinstance(parameter, DynamicWeight):
                parameter.table._keepers.add(optimizer)
        if updater.pinning is not None:
            self.pinning.add(updater)
        return updater


def _listed(optimizer: Any) -> list[_Listed]:
    pairs = [
        (p, number) for number, own in enumerate(optimizer.param_groups) for p in own["params"]
    ]
    return [
        _Listed(parameter, group, position) for position, (parameter, group) in enumerate(pairs)
    ]


def _containers(optimizer: Any) -> tuple[Any, ...]:
    groups = optimizer.param_groups
    return groups, optimizer.state, *map(_parameters, groups)


def _holds(last: _LastStep, optimizer: Any, settings: Sequence[Settings]) -> bool:
    contents = _core.contents_of(_containers(optimizer)), _core.contents_of(last.states)
    if contents != last.contents or not have_no_grads(last.idle):
        return False
    if any(map(_by_gradient, last.skipped)) or any(map(Updater.has_moved, last.updaters)):
        return False
    in_place: set[SetGrads] = set()
    for update in last.updates:
        if not update.updater.can_take(settings[update.group]):
            return False
        if update.set_grads is None:
            if not _is_still_located(update):
                return False
        elif update.set_grads not in in_place:
            if not update.set_grads.is_in_place():
                return False
            in_place.add(update.set_grads)
    return True


def _is_still_located(update: Update) -> bool:
    for parameter, index in zip(update.parameters, update.indices, strict=True):
        if _by_gradient(parameter) != (update.table_set, index):
            return False
    return update.table_set is None or _set_grads_of(update.parameters) is None


def _by_gradient(parameter: Tensor) -> Membership | None:
    """The `Locator` of a step, which updates the tables that have a gradient."""
    grad = parameter.grad
    if isinstance(grad, QueuedGrad) and (table_set := grad._queue.table_set) is not None:
        table = table_set.tables[index := grad._queue.table_index]
        if (table.shape, table.dtype, table.device) == (
            parameter.shape,
            parameter.dtype,
            parameter.device,
        ):
            return table_set.original(), index
    elif grad is None:
        return None
    shard = shard_of(parameter)
    return None if shard and not shard.is_held else (None, 0)


def _set_grads_of(parameters: list[Tensor]) -> SetGrads | None:
    shares = {getattr(parameter.grad, "_shared", None) for parameter in parameters}
    shared = shares.pop() if len(shares) == 1 else None
    owner: SetGrads | None = shared and shared.owner()
    if owner is None or owner.shared is not shared or not owner.is_in_place():
        return None
    return owner if set(map(id, parameters)) <= set(map(id, owner.parameters)) else None
