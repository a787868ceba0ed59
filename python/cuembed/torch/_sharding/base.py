"""What the pooled and the unpooled sharded collection share."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import _core
from ..._tables.dynamic import DynamicTable
from .. import _private
from .._collection import Collection, LocalCollection
from .._lookup.gradients import is_capturing
from .._parallel.fsdp import show_results_to_fsdp
from .._tables.config import TableConfig, draw_seed
from .._tables.names import module_dict
from .._tables.sets import BoundSet, remember
from .alone import Alone
from .dynamic import DynamicShard, ShardedDynamicTable
from .peers import Peers
from .plan import ShardingPlan, Tables, given_topology, read_overrides
from .resharding import resharded
from .results import Pending
from .shard import Shard, ShardedTable, refuse_shard, shard_of
from .step.batch import Batch, Given, Reader
from .step.pipeline import Pipeline

_numbers = itertools.count()


class ShardedCollection(Collection):
    _name: ClassVar[str]

    def __init__(
        self,
        tables: Tables,
        options: dict[str, Any],
        is_weighted: bool | None,
        process_group: Any,
        device: torch.device | str | None,
    ) -> None:
        """`options` has the keywords of `ShardingPlan`."""
        super().__init__()
        self._peers = peers = Peers(self._name, process_group)
        self._pipeline: Pipeline | None = None
        self._alone: Alone | None = None
        # The modules' parameter dicts, what they held at the last call, and those parameters.
        self._known: tuple[Any, bytes, object] = (), b"", None
        self.plan, seed = self._agree_on_plan(tables, options, device)
        features = self.plan._features
        self._reader = Reader(self._name, [feature.key for feature in features], is_weighted)
        self._has_max = any(table.mode == "max" for table in self.plan._tables.values())
        peers.on_all_ranks(partial(self._allocate, tables, seed, device))
        for name, own in self._table_modules().items():
            is_copied = isinstance(tables[name], Tensor) and not own.weight.is_meta
            if is_copied and self.plan[name].kind == "replicated":
                peers.broadcast(own.weight.detach(), 0)
        remember(self)

    def reset_parameters(self) -> None:
        """Gives the tables the numbers that the constructor does, as is needed after `to_empty`."""
        for own in self._table_modules().values():
            own.reset_parameters()

    @_private.disable_dynamo
    def prefetch(self, features: Any) -> None:
        """Sends a later batch's ids to their owners, beside whatever else is running.

        Every rank must call it at the same point. The call that later gets the same tensors,
        unchanged, has only the lookup left. No row is read until then, so it sees every update. Up
        to four batches may be waiting.

        A bad batch raises nothing here, but in its forward pass.
        """
        if not self._peers.is_alone():
            self._present_pipeline().prefetch(partial(self._unpack, features))

    def _begin(self, features: Any) -> tuple[Batch, Pending]:
        batch, finish = self._present_pipeline().forward(
            partial(self._unpack, features), self.training
        )
        return batch, Pending(finish)

    def _look_up_alone(self, features: Any) -> Any:
        pipeline, alone = self._present_pipeline(), self._present_alone()
        if alone.twin.training != self.training:
            alone.twin.train(self.training)
        return alone.look_up(features, self._unpack(features), pipeline.check_indices)

    def _new_twin(self, tables: Mapping[str, Tensor]) -> LocalCollection:
        raise NotImplementedError

    def _present_alone(self) -> Alone:
        if self._alone is None:
            with torch.inference_mode(False):
                twin = self._new_twin(self._tables_by_name())
                self._alone = Alone(twin, self.plan, self._peers.device)
        return self._alone

    def _present_pipeline(self) -> Pipeline:
        dicts, contents, _ = self._known
        if self._pipeline is not None and _core.contents_of(dicts) == contents:
            return self._pipeline
        self._forget()
        show_results_to_fsdp()
        modules, tables = self._table_modules(), self._tables_by_name()
        if any(shard_of(own.weight) is not own._shard for own in modules.values()):
            raise RuntimeError(
                f"{self._name}: a table's parameter has been replaced, as FSDP does, but only this "
                "rank's shard belongs there; leave the collection out of fully_shard with "
                "ignored_params"
            )
        if any(table.is_meta for table in tables.values()):
            raise RuntimeError(
                f"{self._name}: the tables are on the meta device; call to_empty(device=...), and "
                "then reset_parameters() or load a checkpoint"
            )
        plan, dicts = self.plan, tuple(own._parameters for own in modules.values())
        self._peers.device = next(iter(tables.values())).device
        with torch.inference_mode(False):
            declared, machines = list(plan._tables.values()), plan._model.machines
            self._pipeline = Pipeline(
                declared, tables, plan._features, self._peers, machines, self._reader
            )
        self._known = dicts, _core.contents_of(dicts), tables
        return self._pipeline

    def _forget(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline, self._alone, self._known = None, None, ((), b"", None)

    def _unpack(self, features: Any) -> Given:
        given = self._reader.unpack(features, self._peers.device)
        if _private.is_transformed() or is_capturing(self._known[0][0]["weight"]):
            raise NotImplementedError(
                f"{self._name} does not run under torch.func, forward-mode AD or CUDA graph capture"
            )
        if given.weights is not None and self._has_max:
            raise ValueError(f"{self._name}: the batch has weights, which mode 'max' does not take")
        return given

    def _agree_on_plan(
        self, tables: Tables, options: dict[str, Any], device: Any
    ) -> tuple[ShardingPlan, int]:
        """Rank 0's plan and seed. The others' estimates may differ, but not what they declare."""
        peers, given = self._peers, options["placement"]
        with suppress(Exception):
            # A bad device raises below, on all ranks.
            if (own := torch.empty(0, device=device).device).type == "cuda":
                peers.device = own
        local = peers.ranks_per_machine()

        def make_plan() -> tuple[ShardingPlan, object, int, int]:
            topology = given_topology(options["topology"], given)
            topology = replace(topology, ranks_per_machine=topology.ranks_per_machine or local)
            options["topology"] = topology
            plan = ShardingPlan(tables, peers.size, **options)
            for table in tables.values():
                refuse_shard(self._name, table)
            if isinstance(given, ShardingPlan) and given._is_like(plan):
                plan = given
            declared = (
                [(own.name, own.rows, own.width, own.mode) for own in plan._tables.values()],
                repr(read_overrides(given, tables)),
                plan._features,
                list(map(_settings_of, tables.values())),
                plan._model.dtype,
            )
            return plan, declared, draw_seed(), next(_numbers)

        plans, declared, seeds, numbers = zip(*peers.on_all_ranks(make_plan), strict=True)
        if differing := [rank for rank, other in enumerate(declared) if other != declared[0]]:
            raise ValueError(
                f"{self._name}: rank {differing[0]} has other tables, features or placements than "
                "rank 0"
            )
        peers.collection = numbers[0]
        return plans[0], seeds[0]

    def _allocate(self, tables: Tables, seed: int, device: Any) -> None:
        device, dtype = torch.empty(0, device=device).device, self.plan._model.dtype
        if device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(
                f"{self._name}: the device is {device}, expected the CPU, a CUDA device or 'meta'"
            )
        modules = {}
        for name, table in self.plan._tables.items():
            shard = (DynamicShard if table.is_dynamic else Shard)(table, self._peers)
            kind = ShardedDynamicTable if table.is_dynamic else ShardedTable
            modules[name] = kind(shard, tables[name], seed, device, dtype)
        self.add_module(self._holder, module_dict(modules))

    def _bound_sets(self) -> list[tuple[BoundSet, list[Tensor]]]:
        try:
            channels = self._present_pipeline().channels
        except RuntimeError:
            return []
        if self._peers.is_alone():
            return self._present_alone().twin._bound_sets()
        return [(own.table_set(), list(own.tables)) for own in channels if own.held]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._forget()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Checks all the tables before their own modules load any."""
        tables = {f"{prefix}{self._holder}.{n}.": own for n, own in self._table_modules().items()}
        shards = {f"{start}weight": own._shard for start, own in tables.items()}
        given = [(own, {key: state_dict[key]}) for key, own in shards.items() if key in state_dict]
        for weight in resharded(given):
            state_dict.update(weight)
        for start, own in tables.items():
            own._check_loadable(state_dict, start)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> Any:
        return next(iter(self._table_modules().values())).__getstate__()

    def extra_repr(self) -> str:
        return f"features={[feature.name for feature in self.plan._features]}"


def _settings_of(table: object) -> object:
    """What the ranks must agree on beside a table's shape."""
    if isinstance(table, DynamicTable):
        return table._arguments() | {"device": None}
    return table.init if isinstance(table, TableConfig) else None
