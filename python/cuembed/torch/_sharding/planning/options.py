"""The placements that the planner may choose among for one table."""

from collections.abc import Iterator
from typing import NamedTuple

from ..placement import EXCHANGES, Placement, Table, filled_shards
from ..topology import Machines, is_a_sum

NAME = "ShardingPlan"


class Shape(NamedTuple):
    """A placement on the first ranks, which costs the same if it is moved on by `stride` ranks."""

    placement: Placement
    stride: int

    def moved(self, times: int) -> Placement:
        kind, ranks, exchange = self.placement.kind, self.placement.ranks, self.placement.exchange
        return Placement(kind, [rank + times * self.stride for rank in ranks], exchange=exchange)


def shapes_of(
    table: Table, given: Placement | None, machines: Machines, may_cut_columns: bool
) -> list[Shape]:
    """`given` is what the user has decided, if anything."""
    size = machines.world_size
    if given is None:
        kinds = ["table_wise", "row_wise"]
        if not table.is_dynamic:
            kinds += ["replicated"] + ["column_wise"] * may_cut_columns
        bare = [
            own for kind in kinds[: 1 if size == 1 else 4] for own in _of(kind, table, machines)
        ]
    else:
        _check(table, given, size)
        if given.ranks or given.kind == "row_wise":
            bare = [Shape(Placement(given.kind, given.ranks or range(size)), size)]
        else:
            # A table of one column, or a world of one rank, cannot be cut.
            whole = Shape(Placement(given.kind, 0), 1)
            bare = list(_of(given.kind, table, machines)) or [whole]
    shapes = []
    for placement, stride in bare:
        exchanges = _exchanges(table._replace(placement=placement))
        if given is not None and given.exchange is not None:
            if given.exchange not in exchanges:
                what = "unpooled" if table.mode == "concat" else f"row_wise in mode {table.mode!r}"
                raise ValueError(
                    f"{NAME}: table {table.name!r} is {what}, so its exchange must be 'rows'"
                )
            exchanges = (given.exchange,)
        for exchange in exchanges:
            shapes.append(
                Shape(Placement(placement.kind, placement.ranks, exchange=exchange), stride)
            )
    return shapes


def _of(kind: str, table: Table, machines: Machines) -> Iterator[Shape]:
    size, local = machines
    if kind in ("table_wise", "replicated"):
        count = 1 if kind == "table_wise" else size
        yield Shape(Placement(kind, range(count)), count)
        return
    # The ranks of a table that is cut lie within one machine, or are those of whole machines.
    for count in range(2, size + 1):
        if size % count == 0 and (local % count == 0 or count % local == 0):
            filled = filled_shards(table.width, count) if kind == "column_wise" else count
            if filled > 1:
                yield Shape(Placement(kind, range(filled)), count)


def _exchanges(table: Table) -> tuple[str | None, ...]:
    if table.placement.kind == "replicated":
        return (None,)
    needs_rows = table.mode == "concat" or (table.row_shards() > 1 and not is_a_sum(table))
    return ("rows",) if needs_rows else EXCHANGES


def _check(table: Table, placement: Placement, size: int) -> None:
    kind, ranks, everyone = placement.kind, placement.ranks, tuple(range(size))
    subject = f"{NAME}: table {table.name!r} is {kind}"
    if not set(ranks) <= set(everyone):
        raise ValueError(f"{subject} on ranks {ranks}, but there are {size} ranks")
    if table.is_dynamic and kind not in ("table_wise", "row_wise"):
        raise ValueError(f"{subject}, but a dynamic table can only be table_wise or row_wise")
    if kind == "replicated" and ranks not in ((), everyone):
        raise ValueError(f"{subject} on ranks {ranks}, expected all {size} in order")
    if kind == "column_wise" and ranks and filled_shards(table.width, len(ranks)) < len(ranks):
        raise ValueError(
            f"{subject} on {len(ranks)} ranks, but equal ranges of its {table.width} columns fill "
            f"only {filled_shards(table.width, len(ranks))}"
        )
