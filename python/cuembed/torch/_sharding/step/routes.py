"""What a plan fixes about every batch of one channel: where its ids go.

A *piece* is a table, or a range of a column-wise one's columns. A *slot* is a feature's part of the
output that one piece fills. A *route* leads to one shard of a piece, and carries the ids of one
slot or, if rows are returned, of all the piece's slots.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..peers import Peers
from ..placement import Table, shard_length
from ..topology import ChannelKey, Machines, channel_key, index_type
from .batch import upload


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
        self.slots = slots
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
        # The route of each shard of each slot.
        self.by_shard = [numbers[s, n] for s in leaders for n in range(len(slots[s].piece.owners))]
        self.index_type = index_type(max(slot.piece.shard_rows() for slot in slots))
        if slots[0].piece.table.is_dynamic:
            self.index_type = torch.int64
        # On the device: each slot's feature, and each route's rank and slot.
        self.features = upload([slot.feature for slot in slots], peers.device)
        self._ranks = upload([route.rank for route in self.all], peers.device)
        self.first_slots = upload([route.slot for route in self.all], peers.device, torch.int32)

    def pieces_on(self, rank: int) -> list[Piece]:
        """The piece of each route that leads to the rank."""
        return [self.slots[route.slot].piece for route in self.all if route.rank == rank]

    def by_rank(self, of_routes: Tensor) -> Tensor:
        """Adds up each rank's routes, along the first axis."""
        zeros = of_routes.new_zeros(len(self.counts), *of_routes.shape[1:])
        return zeros.index_add_(0, self._ranks, of_routes)
