"""The base class of the optimizers in `cuembed.torch.optim`."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.profiler import record_function

from ... import _core
from ..._frameworks import FRAMEWORKS
from ..._optim.rules import Rule, checked_seed, number
from ..._runtime.interrupts import run_to_the_end
from ..._tables.dynamic import DynamicTable
from ..._tables.id_listing import held
from .. import _private
from .._grad import is_queued
from .._grad.hiding import GRAD
from .._grad.set_grads import scale_grads, split_shared, withdraw_all
from .._lookup.awaited import awaited_tables
from .._parallel import ddp
from .._sharding.shard import shard_of
from .._tables.fused import fuse
from .._tables.sets import collections_of
from .._tables.wrapped import DynamicWeight, is_quantized, is_table_type
from . import saved_state
from .by_id import is_live, kept_by_id
from .clearing import Clearer
from .planner import Membership, Planner
from .saved_state import Group
from .stale_scale import forget_scaling_on_failure
from .updates import Settings, State, Update, copy_state, initial_state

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
    _lacking_options: ClassVar[list[str]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if FusedOptimizer in cls.__bases__:
            cls._rule_name = name = cls.__name__
            particular = _PYTORCH_OPTIONS.get(name.removeprefix("Rowwise"), ())
            theirs = *particular, "weight_decay", "maximize"
            cls._lacking_options = [own for own in theirs if own not in Rule(name).options()]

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
        self._planner, self._clearer = Planner(), Clearer()
        # Without this optimizer, autograd would add its tables' gradients to the hidden ones.
        weakref.finalize(self, withdraw_all).atexit = False
        self._lock = threading.RLock()
        _private.skip_idle_step_hooks(type(self))
        forget_scaling_on_failure(type(self))
        self._is_built = True
        for table in self._tables():
            fuse(table, self)
        ddp.adopt(self._tables())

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
                if self._is_built and (updater := self._planner.updaters.get(parameter)):
                    self._planner.dissolve(updater)
            raise
        for parameter in param_group["params"] if self._is_built else ():
            fuse(parameter, self)
        ddp.adopt(param_group["params"] if self._is_built else ())

    @_private.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each table once, by the sum of all that backward has queued for it.

        As in PyTorch the gradients stay until `zero_grad`, of the optimizer or of the model.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        if getattr(self, "found_inf", False):
            return loss
        # This is `torch.no_grad()`, without its eight Python calls.
        had_grad = torch.is_grad_enabled()
        try:
            _private.set_grad_enabled(False)
            with self._lock:
                self._update(getattr(self, "grad_scale", None))
        finally:
            _private.set_grad_enabled(had_grad)
        return loss

    def _update(self, divisor: Tensor | None) -> None:
        # Every check comes before the first table changes.
        for group in self.param_groups:
            self._refuse_lacking_options(group)
        settings, rates = self._settings(), list(map(self._rate, self.param_groups))
        updates = self._planner.plan_step(self, settings)
        if divisor is not None:
            _unscale(updates, divisor)
        for update in updates:
            update.updater.step(update, settings[update.group], rates[update.group], divisor)

    @_private.never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in PyTorch. It frees what backward has queued, and lets its rows be evicted."""
        for updater in tuple(self._planner.pinning):
            if updater.evicting.isdisjoint(awaited_tables()):
                _core.unpin(FRAMEWORKS, updater.pinning)
        if not set_to_none:
            return super().zero_grad(set_to_none)
        with self._lock:
            # Marking the call for the profiler takes longer than the call.
            if not _private.is_profiling():
                return self._clearer.clear(self.param_groups)
            with record_function(f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"):
                return self._clearer.clear(self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, its tensors are the live state. Only the step counts are copies.

        Those of a sharded table are `DTensor`s, and those of a cached table are on the host. Those
        of a dynamic table are copies, in the order of its `"ids"`. Those include the ids whose
        state waits for a load of the table. If the tables have names, it lists them under
        `"tables"`.
        """
        with self._lock:
            self._prepare_state(with_frozen_shards=True)
            dynamic = [own.table for own in self._tables() if isinstance(own, DynamicWeight)]
            hook = self.register_state_dict_post_hook(saved_state.describe, prepend=True)
            with hook, held(dynamic):
                return dict(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place, so that a CUDA graph of `step` sees the loaded state.

        State goes to the table of the same name, if both have one, and otherwise by position. It
        also takes that of PyTorch's optimizer of the same rule, and TorchRec's row-wise Adagrad's.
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
        if "_planner" not in vars(self):
            # An earlier release's pickle lacks the options that have been added since.
            for group in (self.defaults, *self.param_groups):
                group.update(Rule(self._rule_name).options() | group)
            self._start()
            # A lookup before the first step could evict ids that the stored state belongs to.
            if dynamic := [own for own in self._tables() if isinstance(own, DynamicWeight)]:
                self._prepare_state(dynamic)

    @contextmanager
    def _keeping_state(self, table: DynamicTable) -> Iterator[None]:
        """Surrounds a load of the table, for all of the optimizer's weights with state in it."""
        with self._lock, ExitStack() as stack:
            self._planner.forget_last_step()
            for state in self.state.values():
                if is_live(state) and state["ids"].lies_in(table):
                    stack.enter_context(kept_by_id(state))
            yield

    def _check_group(self, group: Group) -> Rule:
        self._refuse_lacking_options(group)
        self._rate(group)
        checked_seed(type(self).__name__, group["seed"])
        return self._rule(group)

    def _refuse_lacking_options(self, group: Group) -> None:
        for option in self._lacking_options:
            if group.get(option):
                name = type(self).__name__
                raise ValueError(f"{name}: {option} is {group[option]!r}, which it does not have")

    def _check_table(self, parameter: Tensor, rule: Rule) -> None:
        name = type(self).__name__
        if shard := shard_of(parameter):
            shard.check_rule(rule)
        if parameter.dim() != 2:
            raise ValueError(
                f"{name}: got a parameter of shape {tuple(parameter.shape)}, expected only "
                "embedding tables; give the others to torch.optim"
            )
        if is_quantized(parameter):
            raise TypeError(
                f"{name}: a quantized table has no gradient or update; give it only the tables "
                "that are to be trained, as split_parameters lists them"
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
        if (type(lr) is float and 0 <= lr < math.inf) or (isinstance(lr, Tensor) and lr.is_cuda):
            return lr
        return number(f"{type(self).__name__}: lr", lr)

    def _prepare_state(
        self, tables: Iterable[Tensor] | None = None, with_frozen_shards: bool = False
    ) -> None:
        """Gives state to the trainable tables that lack it, and moves a moved table's state."""

        def needs_state(table: Tensor) -> bool:
            if not is_table_type(table) or table.is_meta:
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
                    for table_set, members in collection._bound_sets():
                        found |= {p: (table_set, i) for i, p in enumerate(members) if p in wanted}
            self._planner.plan(self, self._settings(), found.get)
            for table in self._tables() if tables is None else tables:
                if shard_of(table):
                    # get_state_dict gives an optimizer with no state a step on dense zeros.
                    self.state.setdefault(table, {})

    def _settings(self) -> list[Settings]:
        return [
            Settings(self._rule(group), group["seed"], bool(group["stochastic_rounding"]))
            for group in self.param_groups
        ]

    def _install(self, loaded: dict[Tensor, State], rates: list[Any]) -> None:
        """Copies loaded state into the live tensors. A table that has none starts afresh."""
        self._planner.forget_last_step()
        initial: dict[Tensor, State] = {}
        filled: dict[Tensor, float] = {}
        for group, rate in zip(self.param_groups, rates, strict=True):
            initial |= dict.fromkeys(group["params"], initial_state(self._rule(group)))
            # A CUDA graph goes on reading the tensor that it was captured with. Groups that have
            # shared one can keep it only if their loaded rates agree.
            if isinstance(rate, Tensor):
                value = float(group["lr"])
                is_kept = filled.setdefault(rate, value) == value
                group["lr"] = (rate if is_kept else rate.clone()).fill_(value)
        for table, state in loaded.items():
            self.state[table] = dict(state)
        for updater in set(self._planner.updaters.values()):
            # The state of a table that has been resized would not fit the arrays that it had.
            if updater.has_moved():
                self._planner.dissolve(updater)
                continue
            for table, own in zip(updater.parameters, updater.states, strict=True):
                state = loaded.get(table, {})
                copy_state(own, dict.fromkeys(own, 0) | initial[table] | state)
                self.state[table] = state | own
        self._prepare_state()
        # State that no updater has copied is cloned, so that it is not shared with the caller.
        for table, given in loaded.items():
            for name, value in self.state[table].items():
                if value is given.get(name):
                    self.state[table][name] = torch.as_tensor(value).clone()


def _unscale(updates: list[Update], divisor: Tensor) -> None:
    """Divides the queued gradients by what `GradScaler` has multiplied them by."""
    for device in {update.updater.device for update in updates}:
        each = [update.parameters for update in updates if update.updater.device == device]
        whole, others = split_shared(list(map(GRAD.__get__, chain.from_iterable(each))))
        scale_grads(whole, list(filter(is_queued, others)), torch.div, divisor.to(device))
