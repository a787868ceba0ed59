"""What the fused optimizers share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._cached import hand_back
from .._optimizer import checked_seed
from .._rules import ROW_SUM, Rule, number
from ._cached import caches_of
from ._claims import Claim
from ._queue import QueuedGrad
from ._sets import BoundSet
from ._sharding.shard import shard_of
from ._updates import State, Updater, copy_state, state_name

Group = dict[str, Any]
# The set that a parameter is updated in, if any, and its place there.
Seat = tuple[BoundSet | None, int]
Locator = Callable[[Tensor], Seat | None]


class FusedOptimizer(torch.optim.Optimizer):
    # GradScaler then hands over its scale, and takes float16 tables.
    _step_supports_amp_scaling = True
    # Options of PyTorch's optimizer of the same rule that would give other results.
    _lacks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Any, defaults: Group) -> None:
        self._updaters: dict[Tensor, Updater] = {}
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            rule = self._check_group(param_group)
            for parameter in param_group["params"]:
                if shard := shard_of(parameter):
                    shard.check_rule(rule)
                if parameter.dim() != 2:
                    raise ValueError(
                        f"{type(self).__name__}: got a parameter of shape {tuple(parameter.shape)}"
                        ", expected only embedding tables; give the others to torch.optim"
                    )
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        for parameter in param_group["params"]:
            Claim(parameter, self)
            if shard_of(parameter):
                # get_state_dict gives an optimizer with no state a step on dense zeros.
                self.state[parameter] = {}

    # Unlike torch.compiler.disable, it does not import the compiler with this package.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each table once, by the sum of all that backward has queued for it.

        As in PyTorch the gradients stay until `zero_grad`, of the optimizer or of the model.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if hasattr(self, "found_inf"):
            self._refuse_shards()
            if self.found_inf:
                return loss
        scale = getattr(self, "grad_scale", None)
        with torch.no_grad():
            for updater, parameters, rule, lr in self._updates(_by_gradient):
                updater.step([parameter.grad for parameter in parameters], rule, lr, scale)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state of a sharded table comes as `DTensor`s, and exists before its first step.

        That of a cached table is on the host, and is flushed first.
        """
        for cache in caches_of(self.state):
            cache.flush()
        for _ in self._updates(_by_shard):
            pass
        with self.register_state_dict_post_hook(FusedOptimizer._describe_shards, prepend=True):
            return dict(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place, so that a CUDA graph of `step` sees the loaded state.

        It also takes that of PyTorch's optimizer of the same rule.
        """
        loaded: dict[Tensor, State] = {}

        # The base class would round the state to a 16-bit table's type.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            for own, saved in zip(self.param_groups, given["param_groups"], strict=False):
                rule = self._check_group(self.defaults | saved)
                for parameter, key in zip(own["params"], saved["params"], strict=False):
                    state = given["state"].get(key)
                    if state and (shard := shard_of(parameter)):
                        state = shard.own_state(state)
                    if state:
                        loaded[parameter] = self._checked_state(parameter, rule, state)
            groups = [self.defaults | saved for saved in given["param_groups"]]
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self._install(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_updaters" not in vars(self):
            self._updaters = {}
            for group in self.param_groups:
                for parameter in group["params"]:
                    Claim(parameter, self)

    def _check_group(self, group: Group) -> Rule:
        name = type(self).__name__
        for option in (*self._lacks, "maximize"):
            if group.get(option):
                raise ValueError(f"{name}: {option} is {group[option]!r}, which it does not have")
        self._rate(group)
        checked_seed(name, group["seed"])
        return self._rule(group)

    def _rate(self, group: Group) -> Any:
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.is_cuda:
            return lr
        return number(f"{type(self).__name__}: lr", lr)

    def _refuse_shards(self) -> None:
        if any(shard_of(table) for group in self.param_groups for table in group["params"]):
            raise RuntimeError(
                "GradScaler cannot step sharded tables: each rank would find its own overflows, "
                "and the scales would drift apart; use bfloat16, which needs no scaling"
            )

    def _describe_shards(self, saved: dict[str, Any]) -> None:
        for group, keys in zip(self.param_groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], keys["params"], strict=True):
                if shard := shard_of(parameter):
                    state = saved["state"].get(key) or {
                        name: parameter.new_empty(shape, dtype=torch.float32)
                        for name, shape in _state_shapes(parameter, self._rule(group)).items()
                    }
                    saved["state"][key] = shard.whole_state(state)

    def _updates(self, locate: Locator) -> Iterator[tuple[Updater, list[Tensor], Rule, Any]]:
        """Each update of the parameters that `locate` finds, with its rule and its rate."""
        first = 0
        for group in self.param_groups:
            rule, lr = self._rule(group), self._rate(group)
            for place, parameters, owner in list(self._units(group, locate)):
                # Equal rows of different tables must not round alike.
                options = rule, group["seed"] ^ (first + place), bool(group["stochastic_rounding"])
                yield self._updater(parameters, owner, options), parameters, rule, lr
            first += len(group["params"])

    def _units(
        self, group: Group, locate: Locator
    ) -> Iterator[tuple[int, list[Tensor], BoundSet | None]]:
        """The parameters that are updated together, with the first one's place in the group."""
        by_owner: dict[BoundSet, dict[int, tuple[int, Tensor]]] = {}
        for place, parameter in enumerate(group["params"]):
            if (seat := locate(parameter)) is None:
                continue
            if seat[0] is None:
                yield place, [parameter], None
            else:
                by_owner.setdefault(seat[0], {})[seat[1]] = place, parameter
        for owner, members in by_owner.items():
            places, parameters = zip(*(members[i] for i in sorted(members)), strict=True)
            if owner.still_are(parameters) and self._can_join(parameters, owner):
                yield places[0], list(parameters), owner
            else:
                yield from ((place, [parameter], None) for place, parameter in members.values())

    def _can_join(self, parameters: tuple[Tensor, ...], owner: BoundSet) -> bool:
        """A set has one step count. Tables that have parted stay apart."""
        updaters = set(map(self._updaters.get, parameters))
        if any(updater is not None and updater.owner is None for updater in updaters):
            return False
        if len(updaters) == 1 and None not in updaters:
            return True
        return len({int(self.state[parameter].get("step", 0)) for parameter in parameters}) == 1

    def _updater(
        self, parameters: list[Tensor], owner: BoundSet | None, options: tuple[Rule, int, bool]
    ) -> Updater:
        known = self._updaters.get(parameters[0])
        if known and known.serves(parameters, owner, *options):
            return known
        updater = Updater(parameters, owner, *options)
        for parameter, state in zip(parameters, updater.states, strict=True):
            copy_state(state, self.state[parameter])
            self._leave_set(parameter)
        for parameter, state in zip(parameters, updater.states, strict=True):
            self.state[parameter] = dict(state)
            self._updaters[parameter] = updater
        return updater

    def _leave_set(self, parameter: Tensor) -> None:
        """The other tables of its updater keep their state, and get a new one when they need it."""
        old = self._updaters.pop(parameter, None)
        if old is not None and old.owner is not None:
            self._updaters = {p: other for p, other in self._updaters.items() if other is not old}

    def _checked_state(self, parameter: Tensor, rule: Rule, state: Mapping[str, Any]) -> State:
        shapes = _state_shapes(parameter, rule)
        found = {
            name: value.shape
            for name, value in state.items()
            if name != "step" and value is not None
        }
        if found != shapes:
            raise ValueError(
                f"load_state_dict: a table's state is {_listed(found)}, but "
                f"{type(self).__name__} expects {_listed(shapes)}"
            )
        return {name: state[name] for name in shapes} | {"step": int(state.get("step", 0))}

    def _install(self, loaded: dict[Tensor, State]) -> None:
        hand_back(caches_of(self._updaters))
        members: dict[Updater, list[Tensor]] = {}
        for parameter, updater in self._updaters.items():
            members.setdefault(updater, []).append(parameter)
        for updater, parameters in members.items():
            states = [loaded.get(parameter, {}) for parameter in parameters]
            fits = all(not state or state.keys() == updater.states[0].keys() for state in states)
            if not fits or len({state.get("step", 0) for state in states}) > 1:
                for parameter in parameters:
                    del self._updaters[parameter]
                continue
            for parameter, own in zip(parameters, updater.states, strict=True):
                copy_state(own, loaded.pop(parameter, {}))
                self.state[parameter] = dict(own)
        for parameter, state in loaded.items():
            self.state[parameter] = {
                name: torch.as_tensor(value).clone() for name, value in state.items()
            }


def _by_gradient(parameter: Tensor) -> Seat | None:
    grad = parameter.grad
    if isinstance(grad, QueuedGrad):
        return grad._queue.owner, grad._queue.place
    return None if grad is None else (None, 0)


def _by_shard(parameter: Tensor) -> Seat | None:
    shard = shard_of(parameter)
    return shard.seat(parameter) if shard else None


def _state_shapes(parameter: Tensor, rule: Rule) -> dict[str, torch.Size]:
    return {state_name(kind): parameter.shape[: 1 if kind == ROW_SUM else 2] for kind in rule.kinds}


def _listed(shapes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items()}
