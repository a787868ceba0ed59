"""How a dynamic table is cut by a hash of its ids, and how stored shards are cut anew.

Shard `k` of `n` has the ids whose hash lies in the k-th of n equal ranges. In a state dict its
arrays' names begin with `shard<k>of<n>.`, or with nothing if there is just one. So each rank saves
under keys of its own, and loads only the shards whose range overlaps with its own.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._tables.counters import Counters

# Stored checkpoints depend on the hash, so it must never change.
_FACTORS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_HASH_BITS = 31
_PREFIX = re.compile(r"(?:shard(\d+)of(\d+)\.)?(.*)", re.DOTALL)
# The other arrays have an entry for each id.
_OF_THE_SHARD = ("row_numbers", "free_rows", "counters", "admission")


def shards_of(ids: Tensor, count: int | Tensor) -> Tensor:
    """`ids` is int64, whose products wrap around."""
    mixed = ids * _FACTORS[0]
    mixed ^= (mixed >> 32) & 0xFFFFFFFF
    hashes = (mixed.mul_(_FACTORS[1]) >> 64 - _HASH_BITS) & 2**_HASH_BITS - 1
    return hashes.mul_(count) >> _HASH_BITS


class HashRange(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def read(cls, name: str) -> tuple["HashRange", str]:
        """The shard that an array's name begins with, and the rest of it."""
        match: Any = _PREFIX.fullmatch(name)
        return cls(int(match[1] or 0), int(match[2] or 1)), match[3]

    def prefix(self) -> str:
        return f"shard{self.number}of{self.total}." if self.total > 1 else ""

    def owns(self, ids: Tensor) -> Tensor:
        return shards_of(ids, self.total) == self.number

    def sources(self, total: int) -> list["HashRange"]:
        """Those among `total` shards that may have ids of this one."""
        first, end = self.number * total // self.total, -(-(self.number + 1) * total // self.total)
        return [HashRange(number, total) for number in range(first, end)]


def arrays_for(own: HashRange, given: Mapping[str, Any], table: Any = None) -> dict[str, Any]:
    """One shard's arrays under their plain names, from those of any shards that cover it.

    With a `table` that has `max_rows`, ids that do not fit after a new cut are evicted.
    """
    stored: dict[HashRange, dict[str, Any]] = defaultdict(dict)
    for key, array in given.items():
        shard, name = HashRange.read(key)
        stored[shard][name] = array
    if len(totals := {shard.total for shard in stored}) > 1:
        raise ValueError(f"there are shards of a dynamic table for {sorted(totals)} ranks at once")
    if own in stored or not stored:
        return stored[own]
    needed = own.sources(totals.pop())
    if lacking := [shard for shard in needed if "ids" not in stored[shard]]:
        raise ValueError(
            f"the state dict lacks {lacking[0].prefix()}ids of a dynamic table, as when it is "
            "another rank's; save with torch.distributed.checkpoint, or join all ranks' dicts"
        )
    return _cut_anew(own, {shard: stored[shard] for shard in needed}, table)


def _cut_anew(own: HashRange, shards: dict[HashRange, Any], table: Any) -> dict[str, Any]:
    # A lookup that bypasses the collection can leave an id in a shard that does not own it. The
    # collection never read that row, and its owner may have the id too.
    kept = [own.owns(each["ids"]) & shard.owns(each["ids"]) for shard, each in shards.items()]
    sources = list(shards.values())
    first = sources[0]
    arrays = {
        name: torch.cat([each[name][is_own] for each, is_own in zip(sources, kept, strict=True)])
        for name in first
        if name not in _OF_THE_SHARD
    }
    if table is not None and table.max_rows is not None and "usage" in arrays:
        # The high half counts a row's uses, and the low half says when the last one was.
        worth = arrays["usage"] if table.evict == "lfu" else arrays["usage"] & 0xFFFFFFFF
        if len(worth) > table.max_rows:
            best = worth.argsort(descending=True, stable=True)[: table.max_rows]
            arrays = {name: array[best] for name, array in arrays.items()}
    if "counters" in first:
        # All shards' clocks run alike. The statistics and the place of the next eviction do not.
        arrays["counters"] = first["counters"].clone()
        arrays["counters"][Counters._fields.index("hand") :] = 0
    if "admission" in first and len(sources) == 1:
        arrays["admission"] = first["admission"]
    return arrays
