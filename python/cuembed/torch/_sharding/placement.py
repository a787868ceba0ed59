"""Which rows and columns of a table each rank holds."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

KINDS = ("table_wise", "row_wise", "column_wise", "replicated")


@dataclass(frozen=True, init=False)
class Placement:
    """Where a table lies.

    Args:
        kind: `"table_wise"` puts it whole on one rank. `"row_wise"` gives every rank a range of its
            rows, `"column_wise"` gives some ranks a range of its columns, and `"replicated"` gives
            every rank all of it. Ranges are cut as by `torch.chunk`.
        ranks: The one rank of a table-wise table, or those of a column-wise one, from its first
            column on. By default the planner chooses.
    """

    kind: str
    ranks: tuple[int, ...]

    def __init__(self, kind: str, ranks: Iterable[int] | int = ()) -> None:
        if kind not in KINDS:
            raise ValueError(f"Placement: kind is {kind!r}, expected one of {', '.join(KINDS)}")
        listed = tuple(map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks]))
        if len(set(listed)) != len(listed) or (kind == "table_wise" and len(listed) > 1):
            expected = "one" if kind == "table_wise" else "each once"
            raise ValueError(f"Placement: the ranks of {kind} are {listed}, expected {expected}")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "ranks", listed)


class Table(NamedTuple):
    name: str
    rows: int
    width: int
    mode: str
    placement: Placement

    def cut_axis(self) -> int | None:
        return {"row_wise": 0, "column_wise": 1}.get(self.placement.kind)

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
