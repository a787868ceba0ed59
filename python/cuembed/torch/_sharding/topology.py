"""The shape of the machines, and what it means for a table's exchanges."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from ..._optim.rules import number
from .._lookup.gradients import wide_type
from .placement import Table


@dataclass(frozen=True)
class Topology:
    """The machines that a plan is for. The defaults are H100s with NVLink and 400 Gb/s cards.

    Args:
        ranks_per_machine: Each machine has that many consecutive ranks. By default a collection
            goes by the ranks' host names, and a lone plan takes 8, or the largest divisor of the
            world size below that.
        inside: The bytes a second that a rank sends to the others of its machine.
        between: The same, to other machines.
        latency: The seconds that a collective takes if it sends next to nothing.
        memory_bandwidth: The bytes a second that a rank reads from its own memory.
    """

    ranks_per_machine: int | None = None
    _: KW_ONLY
    inside: float = 360e9
    between: float = 45e9
    latency: float = 30e-6
    memory_bandwidth: float = 3e12

    def __post_init__(self) -> None:
        count = self.ranks_per_machine
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"Topology: ranks_per_machine is {count!r}, expected 1 or more")
        number("Topology: latency", self.latency)
        for name in ("inside", "between", "memory_bandwidth"):
            if number(f"Topology: {name}", getattr(self, name)) == 0:
                raise ValueError(f"Topology: {name} is 0, expected a positive number")


class Machines(NamedTuple):
    world_size: int
    # The ranks of one machine.
    size: int

    def number(self) -> int:
        return self.world_size // self.size


class ChannelKey(NamedTuple):
    """Tables with the same key share their exchanges."""

    # "bags", "relayed" (bags that each machine sums before they leave it), "rows" or "replicated".
    way: str
    width: int
    # The type in which rows are returned.
    dtype: torch.dtype
    # How the rank that brought a bag pools what is returned. A mean is a sum that it divides.
    pooling: str = "sum"
    is_dynamic: bool = False


def channel_key(table: Table, width: int, dtype: torch.dtype, machines: Machines) -> ChannelKey:
    """`width` is that of the shard, and `dtype` the table's."""
    placement, is_dynamic = table.placement, table.is_dynamic
    if placement.exchange != "bags":
        pooling = "sum" if is_a_sum(table) else table.mode
        return ChannelKey(placement.exchange or "replicated", width, dtype, pooling, is_dynamic)
    if table.row_shards() == 1:
        return ChannelKey("bags", width, dtype, "sum", is_dynamic)
    is_relayed = 1 < machines.size < machines.world_size and all(
        count == machines.size
        for count in Counter(rank // machines.size for rank in placement.ranks).values()
    )
    # Partial sums travel in float32 or wider, so that the total is rounded only once.
    return ChannelKey(
        "relayed" if is_relayed else "bags", width, wide_type(dtype), "sum", is_dynamic
    )


def is_a_sum(table: Table) -> bool:
    """A mean is a sum over a known divisor, unless ids may turn out to have no row."""
    return table.mode != "max" and not (table.mode == "mean" and table.is_dynamic)


def index_type(rows: int) -> torch.dtype:
    """The type in which the ids of a shard of that many rows travel."""
    return torch.int32 if rows <= 2**31 else torch.int64
