"""The base class of the optimizers in `cuembed.torch.optim`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._optim.rules import Rule, checked_seed, number
from ..._runtime.interrupts import run_to_the_end
from .. import _private
from .._grad import QueuedGrad
from .._sharding.shard import shard_of
from .._tables.cached import CachedWeight
from .._tables.fused import FusedParameter
from .._tables.sets import BoundSet, collections_of
from . import saved_state
from .saved_state import Group
from .updates import Settings, State, Updater, copy_state, initial_state

# The table set that a parameter is updated in, or None if it is updated alone, and its index there.
Membership = tuple[BoundSet | None, int]
# Returns None for a parameter that is not to be updated.
Locator = Callable[[Tensor], Membership | None]

_TABLE_TYPES = (torch.nn.Parameter, Tensor, CachedWeight)

# Options that change the results of PyTorch's optimizer of the same name, and that ours lacks.
_PYTORCH_OPTIONS = {
    "SGD": ("dampening", "nesterov"),
    "Adagrad": ("lr_decay",),
    "Adam": ("amsgrad",),
}


class FusedOptimizer(torch.optim.Optimizer):
    """A direct subclass runs the built-in rule that has the subclass's name."""

    # With this, GradScaler leaves the unscaling to `step`, and accepts float16 tables.
    _step_supports_amp_scaling = True
    _rule_name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if FusedOptimizer in cls.__bases__:
            cls._rule_name = cls.__name__

    def __init__(self, arguments: Mapping[str, Any], /) -> None:
        """`arguments` are those of the subclass's constructor, by name."""
        options = "lr", *Rule(self._rule_name).options(), "seed", "stochastic_rounding"
        # The base class adds the groups one by one. State is made after the last, so that the
        # tables of a collection can share one buffer.
        self._is_built = False
        super().__init__(arguments["params"], {option: arguments[option] for option in options})
        self._start()
        self._prepare_state()

    def _start(self) -> None:
        self._updaters: dict[Tensor, Updater] = {}
        self._lock = threading.RLock()
        self._is_built = True
        for table in self._tables():
            FusedParameter(table, self)

    def _rule(self, group: Group) -> Rule:
        return Rule.from_options(self._rule_name, group)

    def _tables(self) -> list[Tensor]:
        return [table for group in self.param_groups for table in group["params"]]

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            rule = self._check_group(param_group)
            for parameter in param_group["params"]:
                self._check_table(parameter, rule)
            if self._is_built:
                self._prepare_state(param_group["params"])
        except BaseException:
            for parameter in self.param_groups.pop()["params"]:
                self.state.pop(parameter, None)
                if self._is_built:
                    self._updaters.pop(parameter, None)
            raise
        for parameter in param_group["params"] if self._is_built else ():
            FusedParameter(parameter, self)

    @_private.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each table once, by the sum of all that backward has queued for it.

        As in PyTorch the gradients stay until `zero_grad`, of the optimizer or of the model.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if getattr(self, "found_inf", False):
            return loss
        divisor = getattr(self, "grad_scale", None)
        with self._lock, torch.no_grad():
            # The list makes every check and allocation happen before the first table changes.
            for updater, settings, lr in list(self._updates(_by_gradient)):
                updater.step(settings, lr, divisor)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, its tensors are the live state. Only the step counts are copies.

        Those of a sharded table are `DTensor`s, and those of a cached table are on the host. If the
        tables have names, it lists them under `"tables"`.
        """
        with self._lock:
            self._prepare_state(with_frozen_shards=True)
            with self.register_state_dict_post_hook(saved_state.describe, prepend=True):
                return dict(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place, so that a CUDA graph of `step` sees the loaded state.

        State goes to the table of the same name, if both have one, and otherwise by position. It
        also takes that of PyTorch's optimizer of the same rule.
        """
        loaded: dict[Tensor, State] = {}
        rates = [group["lr"] for group in self.param_groups]

        # The base class would round the state to a 16-bit table's type.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups, states = saved_state.read(self, given)
            loaded.update(states)
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            run_to_the_end([lambda: self._install(loaded, rates)])

        with (
            self._lock,
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_updaters" not in vars(self):
            # An earlier release's pickle lacks the options that have been added since.
            for group in (self.defaults, *self.param_groups):
                group.update(Rule(self._rule_name).options() | group)
            self._start()

    def _check_group(self, group: Group) -> Rule:
        name = type(self).__name__
        lacking = _PYTORCH_OPTIONS.get(self._rule_name.removeprefix("Rowwise"), ())
        for option in (*lacking, "weight_decay", "maximize"):
            if group.get(option) and option not in Rule(self._rule_name).options():
                raise ValueError(f"{name}: {option} is {group[option]!r}, which it does not have")
        self._rate(group)
        checked_seed(name, group["seed"])
        return self._rule(group)

    def _check_table(self, parameter: Tensor, rule: Rule) -> None:
        name = type(self).__name__
        if shard := shard_of(parameter):
            shard.check_rule(rule)
        if parameter.dim() != 2:
            raise ValueError(
                f"{name}: got a parameter of shape {tuple(parameter.shape)}, expected only "
                "embedding tables; give the others to torch.optim"
            )
        if hasattr(parameter, "to_local"):
            raise TypeError(
                f"{name}: a table is a DTensor, as under FSDP2, which stores its whole gradient. "
                "Give it to an optimizer from torch.optim, or shard the tables with "
                "cuembed.torch.ShardedEmbeddingBagCollection and leave that out of fully_shard "
                "with ignored_params"
            )

    def _rate(self, group: Group) -> Any:
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.is_cuda:
            return lr
        return number(f"{type(self).__name__}: lr", lr)

    def _prepare_state(
        self, tables: Iterable[Tensor] | None = None, with_frozen_shards: bool = False
    ) -> None:
        """Gives state to the trainable tables that lack it, and moves a moved table's state."""

        def needs_state(table: Tensor) -> bool:
            if type(table) not in _TABLE_TYPES or table.is_meta:
                return False
            if shard := shard_of(table):
                is_wanted = table.requires_grad or with_frozen_shards or self.state.get(table)
                return shard.is_held and bool(is_wanted)
            return bool(table.requires_grad or self.state.get(table))

        with self._lock:
            wanted = set(filter(needs_state, self._tables() if tables is None else tables))
            found: dict[Tensor, Membership] = dict.fromkeys(wanted, (None, 0))
            for collection in collections_of(wanted):
                # Tables that cannot form a table set yet get their state one by one.
                with suppress(TypeError, ValueError):
                    table_set, members = collection._bound_set() or (None, [])
                    found |= {p: (table_set, i) for i, p in enumerate(members) if p in wanted}
            for updater in set(map(self._updaters.get, wanted)):
                if updater is not None and not updater.has_moved():
                    found |= {p: (updater.table_set, i) for i, p in enumerate(updater.parameters)}
            for _ in self._updates(found.get):
                pass
            for table in self._tables() if tables is None else tables:
                if shard_of(table):
                    # get_state_dict gives an optimizer with no state a step on dense zeros.
                    self.state.setdefault(table, {})

    def _updates(self, locate: Locator) -> Iterator[tuple[Updater, Settings, Any]]:
        """Each update of the parameters that `locate` finds, with its settings and its rate."""
        for updater in set(self._updaters.values()):
            if not updater.is_exposed_by(self.state):
                self._dissolve(updater)
        first = 0
        for group in self.param_groups:
            rule, lr = self._rule(group), self._rate(group)
            for index, parameters, table_set in list(self._partition(group, locate)):
                # Each update has its own seed, so that equal rows of two tables round differently.
                seed = group["seed"] ^ (first + index)
                settings = Settings(rule, seed, bool(group["stochastic_rounding"]))
                yield self._updater(parameters, table_set, settings), settings, lr
            first += len(group["params"])

    def _partition(
        self, group: Group, locate: Locator
    ) -> Iterator[tuple[int, list[Tensor], BoundSet | None]]:
        """Yields the parameters of each update, after the first one's index in the group."""
        by_set: dict[BoundSet, dict[int, tuple[int, Tensor]]] = {}
        for index, parameter in enumerate(group["params"]):
            if (membership := locate(parameter)) is None:
                continue
            table_set, table_index = membership
            if table_set is None:
                yield index, [parameter], None
            else:
                by_set.setdefault(table_set, {})[table_index] = index, parameter
        for table_set, members in by_set.items():
            indices, parameters = zip(*(members[i] for i in sorted(members)), strict=True)
            if table_set.still_are(parameters) and self._can_join(parameters):
                yield indices[0], list(parameters), table_set
            else:
                yield from ((index, [parameter], None) for index, parameter in members.values())

    def _can_join(self, parameters: Sequence[Tensor]) -> bool:
        """A table set has one step count, so tables that were updated separately cannot join."""
        updaters = set(map(self._updaters.get, parameters))
        if any(own is not None and own.table_set is None and own.has_stepped for own in updaters):
            return False
        if len(updaters) == 1 and None not in updaters:
            return True
        return len({int(self.state.get(p, {}).get("step", 0)) for p in parameters}) == 1

    def _updater(
        self, parameters: list[Tensor], table_set: BoundSet | None, settings: Settings
    ) -> Updater:
        known = self._updaters.get(parameters[0])
        # `_partition` has already checked that a table set's parameters have not moved.
        is_same = known and known.table_set is table_set and (table_set or not known.has_moved())
        if known and is_same and known.can_take(settings):
            return known
        # A tensor that is made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            updater = Updater(parameters, table_set, settings)
            for parameter, state in zip(parameters, updater.states, strict=True):
                if earlier := self.state.get(parameter):
                    copy_state(state, earlier)
        for parameter in parameters:
            if old := self._updaters.get(parameter):
                self._dissolve(old)
        for parameter, state in zip(parameters, updater.states, strict=True):
            self.state[parameter] = self.state.get(parameter, {}) | state
            self._updaters[parameter] = updater
        return updater

    def _dissolve(self, updater: Updater) -> None:
        """Drops an updater. Its tables keep their state, and get a new one when they need it."""
        for parameter in updater.parameters:
            self._updaters.pop(parameter, None)

    def _install(self, loaded: dict[Tensor, State], rates: list[Any]) -> None:
        """Copies loaded state into the live tensors. A table that has none starts afresh."""
        initial: dict[Tensor, State] = {}
        for group, rate in zip(self.param_groups, rates, strict=True):
            initial |= dict.fromkeys(group["params"], initial_state(self._rule(group)))
            # A CUDA graph goes on reading the tensor that it was captured with.
            if isinstance(rate, Tensor) and group["lr"] is not rate:
                group["lr"] = rate.fill_(float(group["lr"]))
        for table, state in loaded.items():
            self.state[table] = dict(state)
        for updater in set(self._updaters.values()):
            states = [loaded.get(parameter, {}) for parameter in updater.parameters]
            if len({state.get("step", 0) for state in states}) > 1:
                self._dissolve(updater)
                continue
            for table, own, state in zip(updater.parameters, updater.states, states, strict=True):
                copy_state(own, dict.fromkeys(own, 0) | initial[table] | state)
                self.state[table] = state | own
            updater.has_stepped = False
        self._prepare_state()
        # State that no updater has copied is cloned, so that it is not shared with the caller.
        for table, given in loaded.items():
            for name, value in self.state[table].items():
                if value is given.get(name):
                    self.state[table][name] = torch.as_tensor(value).clone()


def _by_gradient(parameter: Tensor) -> Membership | None:
    """The `Locator` of a step, which updates the tables that have a gradient."""
    grad = parameter.grad
    if isinstance(grad, QueuedGrad):
        if grad._queue.table_set is not None:
            return grad._queue.table_set, grad._queue.table_index
    elif grad is None:
        return None
    shard = shard_of(parameter)
    return None if shard and not shard.is_held else (None, 0)
