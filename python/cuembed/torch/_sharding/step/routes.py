"""What a plan fixes about every batch of one channel: where its ids go.

A *piece* is a table, or a range of a column-wise one's columns. A *slot* is a feature's part of the
output that one piece fills. A *route* leads to one shard of a piece, and carries the ids of one
slot or, if rows are returned, of all the piece's slots.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._ops.jagged import bag_ids
from ..._lookup.features import offsets_of
from ..hashed import shards_of
from ..peers import Peers
from ..placement import Table, shard_length
from ..topology import ChannelKey, Machines, channel_key, index_type
from .batch import Batch, upload


class Piece(NamedTuple):
    # The table's number in the collection.
    number: int
    table: Table
    columns: range
    # The owner of each shard.
    owners: tuple[int, ...]

    def shard_rows(self) -> int:
        return shard_length(self.table.rows, len(self.owners))


class Slot(NamedTuple):
    feature: int
    name: str
    piece: Piece


class Route(NamedTuple):
    rank: int
    # The number of its first slot.
    slot: int
    shard: int


class Entries(NamedTuple):
    """The ids of a channel's slots, one slot after another."""

    # Each is counted from the first row of its shard, unless it is a raw id.
    ids: Tensor
    routes: Tensor
    # Bag `s * batch + b` is slot `s` of sample `b`.
    bags: Tensor
    # Its position in the batch.
    sources: Tensor


class RouteTensors(NamedTuple):
    # For each slot.
    features: Tensor
    rows: Tensor
    shard_rows: Tensor
    shards: Tensor
    first_shard: Tensor
    # For each shard of each slot.
    routes: Tensor
    # For each route.
    ranks: Tensor
    slots: Tensor


def slots_by_channel(
    features: Sequence[tuple[str, int]],
    tables: Sequence[Table],
    dtype: torch.dtype,
    machines: Machines,
    rank: int,
) -> dict[ChannelKey, list[Slot]]:
    """`features` has the name of each, and its table's number."""
    found: dict[ChannelKey, list[Slot]] = {}
    for feature, (name, number) in enumerate(features):
        table = tables[number]
        kind, ranks = table.placement.kind, table.placement.ranks
        pieces = [
            Piece(number, table, range(table.width), (rank,) if kind == "replicated" else ranks)
        ]
        if kind == "column_wise":
            shards = zip(ranks, filter(None, map(table.shard_on, ranks)), strict=True)
            pieces = [Piece(number, table, columns, (own,)) for own, (_, columns) in shards]
        for piece in pieces:
            key = channel_key(table, len(piece.columns), dtype, machines)
            found.setdefault(key, []).append(Slot(feature, name, piece))
    return found


class Routes:
    def __init__(self, slots: Sequence[Slot], by_piece: bool, peers: Peers) -> None:
        self._name, self.slots = peers.name, slots
        self.features = np.array([slot.feature for slot in slots])
        # Slots that share their routes are represented by the first.
        firsts: dict[object, int] = {}
        leaders = [
            firsts.setdefault((slot.piece.number, slot.piece.columns) if by_piece else s, s)
            for s, slot in enumerate(slots)
        ]
        self.all = sorted(
            Route(rank, s, shard)
            for s in firsts.values()
            for shard, rank in enumerate(slots[s].piece.owners)
        )
        # How many lead to each rank.
        self.counts = np.bincount([route.rank for route in self.all], minlength=peers.size).tolist()
        numbers = {route[1:]: number for number, route in enumerate(self.all)}
        shards = [len(slot.piece.owners) for slot in slots]
        shard_rows = [slot.piece.shard_rows() for slot in slots]
        self._is_cut, self._is_dynamic = max(shards) > 1, slots[0].piece.table.is_dynamic
        self.index_type = torch.int64 if self._is_dynamic else index_type(max(shard_rows))
        columns = (
            self.features,
            [slot.piece.table.rows for slot in slots],
            shard_rows,
            shards,
            [0, *accumulate(shards[:-1])],
            [numbers[s, shard] for s, n in zip(leaders, shards, strict=True) for shard in range(n)],
            [route.rank for route in self.all],
            [route.slot for route in self.all],
        )
        # The arrays that have a number for each entry are half the size in 32 bits.
        self._narrowest = index_type(max(slot.piece.table.rows for slot in slots) + 1)
        types = torch.int64, torch.int64, self._narrowest, *[torch.int32] * 3, *[torch.int64] * 2
        self.tensors = RouteTensors(*map(upload, columns, [peers.device] * len(types), types))

    def pieces_on(self, rank: int) -> list[Piece]:
        """The piece of each route that leads to the rank."""
        return [self.slots[route.slot].piece for route in self.all if route.rank == rank]

    def by_rank(self, of_routes: Tensor) -> Tensor:
        """Adds up each rank's routes, along the first axis."""
        zeros = of_routes.new_zeros(len(self.counts), *of_routes.shape[1:])
        return zeros.index_add_(0, self.tensors.ranks, of_routes)

    def entries(self, batch: Batch) -> Entries:
        """Raises at once for a bad index, so that none leaves its rank."""
        own, total = self.tensors, int(batch.counts(self.features).sum())
        offsets = offsets_of(batch.lengths[own.features])
        bags = bag_ids(offsets.int(), total=total)
        slots = bags // max(batch.size, 1)
        shifts = batch.starts[own.features] - (offsets[: -1 : batch.size] if batch.size else 0)
        sources = shifts.int().index_select(0, slots)
        sources += torch.arange(total, dtype=torch.int32, device=bags.device)
        ids = batch.indices.index_select(0, sources)
        shards = own.first_shard.index_select(0, slots)
        if not self._is_dynamic:
            if (is_bad := (ids < 0) | (ids >= own.rows.index_select(0, slots))).any():
                self._refuse(batch, slots[is_bad], sources[is_bad])
            ids = ids.to(self._narrowest)
        if self._is_cut and self._is_dynamic:
            shards += shards_of(ids, own.shards.index_select(0, slots))
        elif self._is_cut:
            shard_rows = own.shard_rows.index_select(0, slots)
            shards += ids // shard_rows
            ids = ids % shard_rows
        return Entries(ids.to(self.index_type), own.routes.index_select(0, shards), bags, sources)

    def _refuse(self, batch: Batch, slots: Tensor, sources: Tensor) -> None:
        slot, source = self.slots[int(slots[0])], int(sources[0])
        raise IndexError(
            f"{self._name}: index {int(batch.indices[source])} at position "
            f"{source - int(batch.starts[slot.feature])} of feature {slot.name!r} is out of range "
            f"for a table of {slot.piece.table.rows} rows"
        )
