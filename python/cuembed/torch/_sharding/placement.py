"""Which rows and columns of a table each rank holds."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

KINDS = ("table_wise", "row_wise", "column_wise", "replicated")
EXCHANGES = ("bags", "rows")


@dataclass(frozen=True, init=False)
class Placement:
    """Where a table lies. Two placements are equal if their `kind` and `ranks` are.

    Args:
        kind: `"table_wise"` puts it whole on one rank. `"row_wise"` gives some ranks a range of its
            rows, `"column_wise"` gives some a range of its columns, and `"replicated"` gives every
            rank all of it. Ranges are cut as by `torch.chunk`. A dynamic table's rows are cut by
            a hash of their ids.
        ranks: Those that hold it, from its first row or column on. By default a row-wise table is
            on all, and the planner chooses for the others.
        exchange: With `"bags"`, an owner gets every id and returns pooled rows. With `"rows"`, it
            gets each distinct id once and returns its row. By default the planner chooses.
    """

    kind: str
    ranks: tuple[int, ...]
    exchange: str | None = field(default=None, compare=False)

    def __init__(
        self, kind: str, ranks: Iterable[int] | int = (), *, exchange: str | None = None
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"Placement: kind is {kind!r}, expected one of {', '.join(KINDS)}")
        listed = tuple(map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks]))
        if len(set(listed)) != len(listed) or (kind == "table_wise" and len(listed) > 1):
            expected = "one" if kind == "table_wise" else "each once"
            raise ValueError(f"Placement: the ranks of {kind} are {listed}, expected {expected}")
        if exchange is not None and (exchange not in EXCHANGES or kind == "replicated"):
            expected = "None" if kind == "replicated" else "'bags', 'rows' or None"
            raise ValueError(
                f"Placement: the exchange of {kind} is {exchange!r}, expected {expected}"
            )
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "ranks", listed)
        object.__setattr__(self, "exchange", exchange)


class Table(NamedTuple):
    name: str
    rows: int
    width: int
    # "concat" for an unpooled table.
    mode: str
    placement: Placement
    # Its rows are then cut by a hash of the id, and `rows` is only what the planner expects.
    is_dynamic: bool = False

    def cut_axis(self) -> int | None:
        return {"row_wise": 0, "column_wise": 1}.get(self.placement.kind)

    def row_shards(self) -> int:
        """Into how many shards the rows are cut."""
        return len(self.placement.ranks) if self.cut_axis() == 0 else 1

    def shard_on(self, rank: int) -> tuple[range, range] | None:
        """The rows and columns that the rank holds. A short table leaves the last ranks no rows."""
        ranks = self.placement.ranks
        if rank not in ranks:
            return None
        shard = [range(self.rows), range(self.width)]
        if (axis := self.cut_axis()) is not None:
            length = shard_length(len(shard[axis]), len(ranks))
            shard[axis] = shard[axis][ranks.index(rank) * length :][:length]
        return shard[0], shard[1]


def shard_length(total: int, count: int) -> int:
    return max(1, -(-total // count))


def filled_shards(total: int, count: int) -> int:
    """How many of `count` shards are not empty."""
    return -(-total // shard_length(total, count))
