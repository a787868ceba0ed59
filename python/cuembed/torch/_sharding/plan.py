"""The planner, which needs no process group."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ..._optim.rules import number
from .._functional import check_mode
from .._lookup.declared import Feature, Features, read_features, read_modes
from .._tables.config import FLOAT_TYPES, TableConfig, config_of
from .placement import Placement, Table, filled_shards

_NAME = "ShardingPlan"


class ShardingPlan(Mapping[str, Placement]):
    """The `Placement` of each table, chosen to balance memory and lookups. Print it to see them.

    A table with no more rows than a rank's batch has bags for it is replicated. One is cut if it
    is more than a rank's share of all the bytes, or of all the reading: by rows or, in mode
    `"max"`, by columns. The others go whole, the heaviest first, to the rank with the least load.

    Args:
        tables, mode, features, dtype: As for `ShardedEmbeddingBagCollection`.
        world_size: The number of ranks.
        placement: What is not left to the planner: a `Placement` or the name of a kind, for all
            tables or as a dict for some.
        lookups: The mean length of a bag, for the features where it is not 1.
        batch_size: The samples that each rank is expected to bring.
        memory: The most bytes of tables on a rank. An optimizer's state comes on top.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int] | TableConfig | Tensor],
        world_size: int,
        *,
        mode: str | Mapping[str, str],
        features: Features | None = None,
        dtype: torch.dtype | None = None,
        placement: str | Placement | Mapping[str, str | Placement] | None = None,
        lookups: Mapping[str, float] | None = None,
        batch_size: int = 1024,
        memory: float | None = None,
    ) -> None:
        self._features = read_features(_NAME, tables, features)
        modes = _modes_by_table(tables, self._features, mode)
        self._world_size = _count("world_size", world_size, least=1)
        self._dtype = _common_dtype(tables, dtype)
        self._lookups = _lookups_by_table(self._features, lookups or {})
        self._unplaced = {name: _unplaced(name, tables[name], modes[name]) for name in tables}
        fixed = _read_overrides(placement, tables)
        bags = Counter(feature.table for feature in self._features)
        batch = _count("batch_size", batch_size, least=1)
        chosen = {
            name: self._choose(table, batch * bags[name])
            for name, table in self._unplaced.items()
            if name not in fixed
        }
        limit = math.inf if memory is None else number(f"{_NAME}: memory", memory)
        self._place(chosen | fixed)
        while max(self.bytes_by_rank()) > limit:
            victim = self._next_to_cut(chosen, limit)
            chosen[victim.name] = self._finest(victim)
            self._place(chosen | fixed)

    def bytes_by_rank(self) -> list[int]:
        """The bytes of tables that each rank holds."""
        return [size for size, _ in self._loads]

    def __getitem__(self, name: str) -> Placement:
        return self._tables[name].placement

    def __iter__(self) -> Iterator[str]:
        return iter(self._unplaced)

    def __len__(self) -> int:
        return len(self._unplaced)

    def __repr__(self) -> str:
        tables = [("table", "rows x width", "placement", "ranks")]
        for table in map(self._tables.__getitem__, self):
            kind, ranks = table.placement.kind, table.placement.ranks
            listed = "all" if len(ranks) == self._world_size > 1 else " ".join(map(str, ranks))
            tables.append((table.name, f"{table.rows:,} x {table.width}", kind, listed))
        reading = sum(read for _, read in self._loads) or 1
        ranks_rows = [("rank", "MiB", "share of reading")]
        for rank, (size, read) in enumerate(self._loads):
            ranks_rows.append((str(rank), f"{size / 2**20:,.1f}", f"{read / reading:.0%}"))
        return "\n".join([*_aligned(tables), *_aligned(ranks_rows)])

    def _weigh(self, table: Table, rank: int | None = None) -> tuple[int, float]:
        """The table's bytes that a rank holds, and reads for a sample. By default, all ranks'."""
        rows, width, share = table.rows, table.width, 1.0
        if rank is not None:
            rows, width = map(len, table.shard_on(rank) or ((), ()))
            if table.placement.kind == "replicated":
                share = 1 / self._world_size
            elif table.rows:
                share = rows / table.rows
        row_bytes = width * self._dtype.itemsize
        return rows * row_bytes, share * self._lookups[table.name] * row_bytes

    def _shares(self, size: float, read: float) -> tuple[float, float]:
        """Both figures, as fractions of one rank's even share of the totals."""
        all_size, all_read = self._totals
        return size * self._world_size / (all_size or 1), read * self._world_size / (all_read or 1)

    @cached_property
    def _totals(self) -> list[float]:
        return list(map(sum, zip(*map(self._weigh, self._unplaced.values()), strict=True)))

    def _choose(self, table: Table, bags: int) -> Placement:
        if self._world_size == 1:
            return Placement("table_wise")
        if table.rows <= bags:  # its whole gradient is less to send than its results
            return Placement("replicated")
        size, read = self._shares(*self._weigh(table))
        # Row-wise, every rank returns a sum for each bag, which pays only if bags are long.
        has_long_bags = self._lookups[table.name] >= self._world_size
        return _cut(table) if size > 1 or (read > 1 and has_long_bags) else Placement("table_wise")

    def _place(self, placements: Mapping[str, Placement]) -> None:
        def priority(table: Table) -> tuple[bool, float]:
            placement = placements[table.name]
            is_free = placement.kind in ("table_wise", "column_wise") and not placement.ranks
            return is_free, -max(self._shares(*self._weigh(table)))

        self._loads = [(0, 0.0)] * self._world_size
        self._tables: dict[str, Table] = {}
        for table in sorted(self._unplaced.values(), key=priority):
            table = table._replace(placement=self._with_ranks(table, placements[table.name]))
            self._tables[table.name] = table
            for rank in table.placement.ranks:
                size, read = self._weigh(table, rank)
                self._loads[rank] = self._loads[rank][0] + size, self._loads[rank][1] + read

    def _with_ranks(self, table: Table, placement: Placement) -> Placement:
        everyone = tuple(range(self._world_size))
        _check_placement(table, placement, everyone)
        if placement.kind in ("row_wise", "replicated"):
            return Placement(placement.kind, everyone)
        if placement.ranks:
            return placement
        shares, count = self._shares(*self._weigh(table)), 1
        if placement.kind == "column_wise":
            count = filled_shards(table.width, min(max(2, math.ceil(max(shares))), len(everyone)))

        def load_after(rank: int) -> float:
            pairs = zip(self._shares(*self._loads[rank]), shares, strict=True)
            return sum((own + added / count) ** 2 - own**2 for own, added in pairs)

        return Placement(placement.kind, sorted(sorted(everyone, key=load_after)[:count]))

    def _finest(self, table: Table) -> Placement:
        count = self._world_size
        if table.mode == "max":
            count = filled_shards(table.width, count)
        return Placement(_cut(table).kind, range(count))

    def _next_to_cut(self, chosen: Mapping[str, Placement], limit: float) -> Table:
        sizes = self.bytes_by_rank()
        fullest = sizes.index(max(sizes))
        tables = [self._tables[name] for name in chosen]
        uncut = [
            t for t in tables if t.placement != self._finest(t) and fullest in t.placement.ranks
        ]
        if not uncut:
            raise ValueError(
                f"{_NAME}: rank {fullest} needs {max(sizes):,} bytes with no table left to cut, "
                f"but memory is {limit:,.0f}"
            )
        return max(uncut, key=self._weigh)


def _cut(table: Table) -> Placement:
    return Placement("column_wise" if table.mode == "max" else "row_wise")


def _check_placement(table: Table, placement: Placement, everyone: tuple[int, ...]) -> None:
    kind, ranks = placement.kind, placement.ranks
    subject = f"{_NAME}: table {table.name!r} is {kind}"
    if not set(ranks) <= set(everyone):
        raise ValueError(f"{subject} on ranks {ranks}, but there are {len(everyone)} ranks")
    if kind in ("row_wise", "replicated") and ranks not in ((), everyone):
        raise ValueError(f"{subject} on ranks {ranks}, expected all {len(everyone)} in order")
    if kind == "row_wise" and table.mode == "max":
        raise ValueError(f"{subject}, which mode 'max' does not allow; use column_wise")
    if kind == "column_wise" and ranks and filled_shards(table.width, len(ranks)) < len(ranks):
        raise ValueError(
            f"{subject} on {len(ranks)} ranks, but equal ranges of its {table.width} columns fill "
            f"only {filled_shards(table.width, len(ranks))}"
        )


def _unplaced(name: str, table: object, mode: str) -> Table:
    check_mode(_NAME, mode, False, False, False)
    config = config_of(_NAME, name, table)
    if config.padding_idx is not None:
        raise NotImplementedError(
            f"{_NAME}: table {name!r} has a padding_idx, which a sharded table does not take; "
            "leave the padding out of the bags"
        )
    return Table(name, config.rows, config.width, mode, Placement("table_wise"))


def _modes_by_table(
    tables: Mapping[str, object], features: list[Feature], mode: str | Mapping[str, str]
) -> dict[str, str]:
    by_table, own_modes = read_modes(_NAME, tables, features, mode)
    used: dict[str, str] = {}
    for feature, own in zip(features, own_modes, strict=True):
        wanted = own or by_table[feature.table]
        if (other := used.setdefault(feature.table, wanted)) != wanted:
            raise NotImplementedError(
                f"{_NAME}: the features of table {feature.table!r} have the modes {other!r} and "
                f"{wanted!r}, but a sharded table has one for all"
            )
    return by_table | used


def _count(subject: str, given: int, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, SupportsIndex):
        raise TypeError(f"{_NAME}: {subject} is {given!r}, expected an integer")
    if given < least:
        raise ValueError(f"{_NAME}: {subject} is {given}, expected {least} or more")
    return operator.index(given)


def _common_dtype(tables: Mapping[str, object], given: torch.dtype | None) -> torch.dtype:
    of_tensors = {t.dtype for t in tables.values() if isinstance(t, Tensor)}
    default = {given} if given else of_tensors or {torch.get_default_dtype()}
    declared = {t.dtype if isinstance(t, TableConfig) else None for t in tables.values()}
    found = {own for own in declared if own} | (default if None in declared else set())
    if len(found) > 1 or not found.issubset(FLOAT_TYPES):
        raise TypeError(
            f"{_NAME}: the tables are {' and '.join(sorted(map(str, found)))}, expected one of "
            "float32, float64, float16 and bfloat16 for all"
        )
    return found.pop()


def _lookups_by_table(features: list[Feature], given: Mapping[str, float]) -> dict[str, float]:
    keys = {feature.key for feature in features}
    if unknown := [name for name in given if name not in keys]:
        raise ValueError(f"{_NAME}: lookups names {unknown[0]!r}, which is not a feature")
    lookups: dict[str, float] = defaultdict(float)
    for _, key, table in features:
        lookups[table] += number(f"{_NAME}: lookups[{key!r}]", given.get(key, 1))
    return lookups


def _read_overrides(given: Any, tables: Mapping[str, object]) -> dict[str, Placement]:
    if given is None:
        return {}
    each = given if isinstance(given, Mapping) else dict.fromkeys(tables, given)
    if unknown := [name for name in each if name not in tables]:
        raise ValueError(f"{_NAME}: placement names {unknown[0]!r}, which is not a table")
    return {
        name: one if isinstance(one, Placement) else Placement(one) for name, one in each.items()
    }


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
