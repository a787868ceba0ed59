"""The plan, which needs no process group."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch import Tensor

from ..._optim.rules import Rule, StateArray, number
from ..._tables.base import WrappedTable
from ..._tables.dynamic import DynamicTable
from .._functional import check_mode
from .._lookup.declared import Feature, Features, read_features, read_modes
from .._tables.config import FLOAT_TYPES, TableConfig, config_of
from .._tables.wrapped import WrappedWeight
from .._tables.wrapped.base import float_type
from .placement import Placement, Table
from .planning import report
from .planning.costs import Estimate, Model
from .planning.options import NAME, shapes_of
from .planning.search import search
from .topology import Machines, Topology

Tables: TypeAlias = Mapping[str, tuple[int, int] | TableConfig | Tensor | DynamicTable]
Placements: TypeAlias = str | Placement | Mapping[str, str | Placement] | None

_USUAL_MACHINE = 8
# Without a limit on memory, a rank may hold this much more than its even share.
_SPARE_BYTES = 4 << 30
# The ids that a dynamic table without `max_rows` is planned for, unless it has more already.
_EXPECTED_IDS = 1 << 20


class ShardingPlan(Mapping[str, Placement]):
    """The `Placement` of each table, chosen to minimize a model of a training step's time.

    Print it to see the placements, and `explain()` to see the model's estimate.

    Args:
        tables, mode, features, dtype: As for `ShardedEmbeddingBagCollection`. The mode `"concat"`
            plans for a `ShardedEmbeddingCollection`.
        world_size: The number of ranks.
        placement: What is not left to the planner: a `Placement` or the name of a kind, for all
            tables or as a dict for some. A plan also brings its `topology`.
        lookups: The mean length of a bag, for the features where it is not 1.
        batch_size: The samples that each rank is expected to bring.
        skew: How unevenly ids come: the k-th commonest has a chance in proportion to `k ** -skew`.
        optimizer: A class from `cuembed.torch.optim`, or a `functools.partial` of one. Its state
            then counts as memory. Columns are cut only for one that allows it.
        memory: The most bytes on a rank. By default that is 4 GiB more than its even share.
        topology: The machines and their links.
    """

    def __init__(
        self,
        tables: Tables,
        world_size: int,
        *,
        mode: str | Mapping[str, str],
        features: Features | None = None,
        dtype: torch.dtype | None = None,
        placement: Placements = None,
        lookups: Mapping[str, float] | None = None,
        batch_size: int = 1024,
        skew: float = 1.0,
        optimizer: Any = None,
        memory: float | None = None,
        topology: Topology | None = None,
    ) -> None:
        self._features = read_features(NAME, tables, features)
        modes = _modes_by_table(tables, self._features, mode)
        unplaced = [_unplaced(name, tables[name], modes[name], mode) for name in tables]
        size = _count("world_size", world_size, least=1)
        topology = _fitted(given_topology(topology, placement), size)
        self._model = model = Model(
            topology,
            Machines(size, topology.ranks_per_machine or size),
            _common_dtype(tables, dtype),
            _count("batch_size", batch_size, least=1),
            number(f"{NAME}: skew", skew),
            _state_of(optimizer),
            _lookups_by_table(tables, self._features, lookups or {}),
        )
        # Nobody knows how large these will be, so they go to all ranks.
        growing = [
            n for n, own in tables.items() if isinstance(own, DynamicTable) and not own.max_rows
        ]
        fixed = dict.fromkeys(growing, Placement("row_wise")) | read_overrides(placement, tables)
        may_cut_columns = optimizer is not None and not any(a.is_per_row for a in model.state)
        shapes = {
            table.name: shapes_of(table, fixed.get(table.name), model.machines, may_cut_columns)
            for table in unplaced
        }
        share = sum(model.memory(table.rows, table.width) for table in unplaced) / size
        limit = share + _SPARE_BYTES if memory is None else number(f"{NAME}: memory", memory)
        chosen = zip(unplaced, search(model, unplaced, shapes, max(limit, 1)), strict=True)
        self._tables = {table.name: table._replace(placement=own) for table, own in chosen}
        if memory is not None and max(sizes := self.bytes_by_rank()) > limit:
            raise ValueError(
                f"{NAME}: rank {sizes.index(max(sizes))} needs {max(sizes):,} bytes with no table "
                f"left to cut, but memory is {limit:,.0f}"
            )

    @property
    def topology(self) -> Topology:
        return self._model.topology

    def bytes_by_rank(self) -> list[int]:
        """The bytes that each rank holds: its shards, and the state of the given `optimizer`."""
        sizes = [0] * self._model.machines.world_size
        for table in self._tables.values():
            for rank in table.placement.ranks:
                sizes[rank] += self._model.memory(*map(len, table.shard_on(rank) or ()))
        return sizes

    def estimate(self) -> Estimate:
        """The model's `step`, `kernels` and `links` in seconds, and the bytes that a rank sends.

        Those are `bytes_inside` and `bytes_between` machines, as the mean over the ranks.
        """
        return self._model.estimate(self._tables.values())

    def explain(self) -> str:
        """Each table's placement and costs, and the estimate of a step."""
        model, tables = self._model, list(self._tables.values())
        lines = report.describe_tables(tables, model.machines.world_size, model)
        lines += report.describe_estimate(self.estimate(), model)
        return "\n".join([*lines, report.describe_memory(self.bytes_by_rank())])

    def __getitem__(self, name: str) -> Placement:
        return self._tables[name].placement

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        lines = report.describe_tables(list(self._tables.values()), self._model.machines.world_size)
        return "\n".join([*lines, report.describe_memory(self.bytes_by_rank())])

    def _is_like(self, other: "ShardingPlan") -> bool:
        """Whether it has the same tables, features and machines, whatever its estimates."""
        mine, theirs = (
            (repr(list(own._tables.values())), own._features, own._model[:3])
            for own in (self, other)
        )
        return mine == theirs

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_model" not in state:
            # An earlier release's plan has no model, so one is made around its placements.
            tables = [state["_tables"][name] for name in state["_unplaced"]]
            plan = ShardingPlan(
                {table.name: (table.rows, table.width) for table in tables},
                state["_world_size"],
                mode={table.name: table.mode for table in tables},
                dtype=state["_dtype"],
                placement={table.name: table.placement for table in tables},
            )
            state = vars(plan)
        vars(self).update(state)


def given_topology(topology: object, placement: object) -> Topology:
    if topology is None:
        return placement.topology if isinstance(placement, ShardingPlan) else Topology()
    if not isinstance(topology, Topology):
        raise TypeError(f"{NAME}: topology has type {type(topology).__name__}, expected a Topology")
    return topology


def _fitted(topology: Topology, size: int) -> Topology:
    usual = max(count for count in range(1, _USUAL_MACHINE + 1) if size % count == 0)
    local = min(topology.ranks_per_machine or usual, size)
    if size % local:
        raise ValueError(f"{NAME}: {size} ranks do not fill machines of {local}")
    return replace(topology, ranks_per_machine=local)


def _state_of(optimizer: Any) -> list[StateArray]:
    if optimizer is None:
        return []
    kind, given = (
        (optimizer.func, optimizer.keywords) if type(optimizer) is partial else (optimizer, {})
    )
    if not isinstance(kind, type) or not hasattr(kind, "_rule_name"):
        raise TypeError(
            f"{NAME}: optimizer is {optimizer!r}, expected a class from cuembed.torch.optim"
        )
    name = kind._rule_name
    return Rule.from_options(name, Rule(name).options() | given).state_arrays()


def _unplaced(name: str, table: object, mode: str, all_modes: object) -> Table:
    if all_modes != "concat":
        check_mode(NAME, mode, False, False, False)
    if isinstance(table, DynamicTable):
        rows = table.max_rows or max(len(table), _EXPECTED_IDS)
        return Table(name, rows, table.width, mode, Placement("table_wise"), True)
    if isinstance(table, WrappedTable | WrappedWeight):
        raise TypeError(
            f"{NAME}: table {name!r} is a {type(table).__name__}, expected its shape, a "
            "TableConfig, a plain tensor or a DynamicTable"
        )
    config = config_of(NAME, name, table)
    if config.padding_idx is not None:
        raise NotImplementedError(
            f"{NAME}: table {name!r} has a padding_idx, which a sharded table does not take; "
            "leave the padding out of the bags"
        )
    return Table(name, config.rows, config.width, mode, Placement("table_wise"))


def _modes_by_table(
    tables: Mapping[str, object], features: list[Feature], mode: str | Mapping[str, str]
) -> dict[str, str]:
    by_table, own_modes = read_modes(NAME, tables, features, mode)
    used: dict[str, str] = {}
    for feature, own in zip(features, own_modes, strict=True):
        wanted = own or by_table[feature.table]
        if (other := used.setdefault(feature.table, wanted)) != wanted:
            raise NotImplementedError(
                f"{NAME}: the features of table {feature.table!r} have the modes {other!r} and "
                f"{wanted!r}, but a sharded table has one for all"
            )
    return by_table | used


def _count(subject: str, given: int, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, SupportsIndex):
        raise TypeError(f"{NAME}: {subject} is {given!r}, expected an integer")
    if given < least:
        raise ValueError(f"{NAME}: {subject} is {given}, expected {least} or more")
    return operator.index(given)


def _common_dtype(tables: Mapping[str, object], given: torch.dtype | None) -> torch.dtype:
    of_tensors = {t.dtype for t in tables.values() if isinstance(t, Tensor)}
    default = {given} if given else of_tensors or {torch.get_default_dtype()}
    declared = {
        float_type(t.dtype) if isinstance(t, TableConfig | DynamicTable) and t.dtype else None
        for t in tables.values()
    }
    found = {own for own in declared if own} | (default if None in declared else set())
    if len(found) > 1 or not found.issubset(FLOAT_TYPES):
        raise TypeError(
            f"{NAME}: the tables are {' and '.join(sorted(map(str, found)))}, expected one of "
            "float32, float64, float16 and bfloat16 for all"
        )
    return found.pop()


def _lookups_by_table(
    tables: Mapping[str, object], features: list[Feature], given: Mapping[str, float]
) -> dict[str, list[float]]:
    keys = {feature.key for feature in features}
    if unknown := [name for name in given if name not in keys]:
        raise ValueError(f"{NAME}: lookups names {unknown[0]!r}, which is not a feature")
    lookups: dict[str, list[float]] = {name: [] for name in tables}
    for _, key, table in features:
        lookups[table].append(number(f"{NAME}: lookups[{key!r}]", given.get(key, 1)))
    return lookups


def read_overrides(given: Any, tables: Mapping[str, object]) -> dict[str, Placement]:
    if given is None:
        return {}
    each = given if isinstance(given, Mapping) else dict.fromkeys(tables, given)
    if unknown := [name for name in each if name not in tables]:
        raise ValueError(f"{NAME}: placement names {unknown[0]!r}, which is not a table")
    return {
        name: one if isinstance(one, Placement) else Placement(one) for name, one in each.items()
    }
