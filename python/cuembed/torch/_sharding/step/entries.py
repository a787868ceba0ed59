"""Picks the channels' ids out of a batch, checks them, and finds the route of each."""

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
from ..topology import index_type
from .batch import Batch, upload
from .routes import Routes

# A bag's length travels with a flag beside it, in 32 bits.
_MOST_ENTRIES = 2**30 - 1


class Entries(NamedTuple):
    """The ids of a channel's slots, one slot after another."""

    # Each is counted from the first row of its shard, unless it is a raw id.
    ids: Tensor
    routes: Tensor
    # Bag `s * batch + b` is slot `s` of sample `b`.
    bags: Tensor
    # Its position in the batch.
    sources: Tensor


class Router:
    """Takes several channels in one pass, whose tables are all dynamic or all plain."""

    def __init__(self, channels: Sequence[Routes], peers: Peers) -> None:
        self._name, self._slots = peers.name, [slot for own in channels for slot in own.slots]
        self._first_slots = [0, *accumulate(len(own.slots) for own in channels[:-1])]
        pieces, device = [slot.piece for slot in self._slots], peers.device
        rows, shards = [own.table.rows for own in pieces], [len(own.owners) for own in pieces]
        self._is_cut, self._is_dynamic = max(shards) > 1, pieces[0].table.is_dynamic
        # The arrays that have a number for each entry are half the size in 32 bits.
        self._narrowest = index_type(max(rows) + 1)
        self._on_host = np.array([slot.feature for slot in self._slots])
        self._features, self._rows = upload(self._on_host, device), upload(rows, device)
        self._shard_rows = upload([own.shard_rows() for own in pieces], device, self._narrowest)
        self._shards, self._first_shards, self._routes = (
            upload(numbers, device, torch.int32)
            for numbers in (
                shards,
                [0, *accumulate(shards[:-1])],
                [route for own in channels for route in own.by_shard],
            )
        )

    def entries(self, batch: Batch) -> list[Entries]:
        """Those of each channel. A bad index raises at once, so that none leaves its rank."""
        counts = np.add.reduceat(batch.counts(self._on_host), self._first_slots).tolist()
        ids, slots, bags, sources = self._pick(batch, sum(counts))
        shards = self._first_shards.index_select(0, slots)
        if not self._is_dynamic:
            if (is_bad := (ids < 0) | (ids >= self._rows.index_select(0, slots))).any():
                self._refuse(batch, slots[is_bad], sources[is_bad])
            ids = ids.to(self._narrowest)
        if self._is_cut and self._is_dynamic:
            shards += shards_of(ids, self._shards.index_select(0, slots))
        elif self._is_cut:
            shard_rows = self._shard_rows.index_select(0, slots)
            shards += ids // shard_rows
            ids = ids % shard_rows
        arrays = ids, self._routes.index_select(0, shards), bags, sources
        found = list(map(Entries, *(own.split(counts) for own in arrays)))
        for own, first in zip(found[1:], self._first_slots[1:], strict=True):
            own.bags.sub_(first * batch.size)
        return found

    def _pick(self, batch: Batch, total: int) -> tuple[Tensor, ...]:
        """Each entry's id, slot, bag and position in the batch."""
        if max(total, len(batch.indices), len(self._slots) * batch.size) > _MOST_ENTRIES:
            raise ValueError(
                f"{self._name}: the batch has 2**30 indices or bags or more, counting each once "
                "for every table and range of columns that looks it up"
            )
        offsets = offsets_of(batch.lengths[self._features]).int()
        bags = bag_ids(offsets, total=total)
        slots = bags // max(batch.size, 1)
        shifts = batch.starts[self._features] - (offsets[: -1 : batch.size] if batch.size else 0)
        sources = shifts.int().index_select(0, slots)
        sources += torch.arange(total, dtype=torch.int32, device=bags.device)
        return batch.indices.index_select(0, sources), slots, bags, sources

    def _refuse(self, batch: Batch, slots: Tensor, sources: Tensor) -> None:
        slot, source = self._slots[int(slots[0])], int(sources[0])
        raise IndexError(
            f"{self._name}: index {int(batch.indices[source])} at position "
            f"{source - int(batch.starts[slot.feature])} of feature {slot.name!r} is out of range "
            f"for a table of {slot.piece.table.rows} rows"
        )
