"""A model of what a table adds to a training step, under a given placement.

A step takes the kernels of its busiest rank, and then each channel's collectives, which last as
long as their fullest link. Nothing overlaps, and the host's time is left out.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ...._optim.rules import StateArray
from ..._lookup.gradients import wide_type
from ..placement import Table, shard_length
from ..topology import ChannelKey, Machines, Topology, channel_key, index_type

# A kernel's time is counted as the bytes of memory that the device could read meanwhile. These
# numbers are estimates for an H100, which benchmarks/scaling.py compares with its kernels.
_SORTING_AN_ID = 200
_ROUTING_AN_ID = {"bags": 500, "relayed": 500, "rows": 900, "replicated": 900}
# In rows: an entry's row is read in forward and its gradient in backward, mostly from the cache.
_READING_AN_ENTRY = 0.8
_UPDATING_A_ROW = 3.5
# Planning and starting one feature of a table set, which has one for each route of each sender.
_A_FEATURE = 3e5
# The many small kernels of a channel, whatever its batch.
_CHANNEL_BYTES = 4e8

_COLLECTIVES = {"bags": 4, "relayed": 6, "rows": 4, "replicated": 1}
# Forward and backward each begin with a header.
_HEADERS = 2
_LENGTH_BYTES = 4


class Cost(NamedTuple):
    """What a table adds to a step. Times are in seconds."""

    channel: ChannelKey
    # On every rank, for its own batch.
    common_kernels: float
    # On each rank that holds a shard.
    kernels: float
    links: float
    memory: float
    # The bytes that all ranks together send inside their machines, and between them.
    inside: float
    between: float


class Estimate(NamedTuple):
    """The model's figures for one training step, in seconds and in the bytes that a rank sends."""

    kernels: float
    links: float
    bytes_inside: float
    bytes_between: float

    @property
    def step(self) -> float:
        return self.kernels + self.links


class Model(NamedTuple):
    topology: Topology
    machines: Machines
    dtype: torch.dtype
    batch_size: int
    skew: float
    state: Sequence[StateArray]
    # The mean bag length of each of a table's features.
    lookups: Mapping[str, Sequence[float]]

    def memory(self, rows: int, width: int) -> int:
        state = sum(1 if array.is_per_row else width for array in self.state)
        return rows * (width * self.dtype.itemsize + state * 4)

    def channel_seconds(self, key: ChannelKey) -> tuple[float, float]:
        """The kernels and the links that a channel takes even if it has next to nothing to send."""
        if self.machines.world_size == 1:
            return 0, 0
        kernels = _CHANNEL_BYTES / self.topology.memory_bandwidth
        return kernels, _COLLECTIVES[key.way] * self.topology.latency

    def cost(self, table: Table) -> Cost:
        owners, shards = len(table.placement.ranks), table.row_shards()
        pieces = owners if table.cut_axis() == 1 else 1
        width = shard_length(table.width, pieces)
        key = channel_key(table, width, self.dtype, self.machines)
        memory = self.memory(-(-table.rows // shards), width)
        common, kernels = self._kernel_bytes(table, key)
        seconds = [n / self.topology.memory_bandwidth for n in (common * pieces, kernels)]
        links, inside, between = 0.0, 0.0, 0.0
        for near, far in self._transfers(table, key):
            links += max(near / self.topology.inside, far / self.topology.between)
            inside, between = inside + near * owners, between + far * owners
        return Cost(key, seconds[0], seconds[1], links, memory, inside, between)

    def estimate(self, tables: Iterable[Table]) -> Estimate:
        size = self.machines.world_size
        kernels, inside, between = np.zeros(size), 0.0, 0.0
        links: dict[ChannelKey, np.ndarray] = {}
        for table in tables:
            cost, ranks = self.cost(table), list(table.placement.ranks)
            kernels += cost.common_kernels
            kernels[ranks] += cost.kernels
            links.setdefault(cost.channel, np.zeros(size))[ranks] += cost.links
            inside, between = inside + cost.inside, between + cost.between
        fixed = np.sum([self.channel_seconds(key) for key in links], axis=0)
        headers = _HEADERS * self.topology.latency * (size > 1)
        waits = fixed[1] + headers + sum(own.max() for own in links.values())
        return Estimate(
            float(fixed[0] + kernels.max()), float(waits), inside / size, between / size
        )

    def _entries(self, table: Table) -> float:
        return self.batch_size * sum(self.lookups[table.name])

    def _returned(self, table: Table, key: ChannelKey) -> float:
        """The rows that one rank gets back for its batch, from all the owners of a column."""
        if key.way in ("rows", "replicated"):
            return distinct_rows(table.rows, self._entries(table), self.skew)
        senders = table.row_shards() // (self.machines.size if key.way == "relayed" else 1)
        filled = sum(_chance_of_an_entry(length, senders) for length in self.lookups[table.name])
        return self.batch_size * filled * senders

    def _kernel_bytes(self, table: Table, key: ChannelKey) -> tuple[float, float]:
        """The work of each rank for its own batch, and that of each owner for all ranks'."""
        size, entries = self.machines.world_size, self._entries(table)
        row, returned = key.width * key.dtype.itemsize, self._returned(table, key)
        features = len(self.lookups[table.name])
        bags = self.batch_size * features
        outputs = entries if table.mode == "concat" else bags
        per_entry = _SORTING_AN_ID + _READING_AN_ENTRY * row
        updated = distinct_rows(table.rows, size * entries, self.skew)
        update = updated * _UPDATING_A_ROW * self.memory(1, key.width)
        if size == 1:
            return 0, entries * per_entry + update + 2 * outputs * row
        common = entries * _ROUTING_AN_ID[key.way] + (3 * outputs + 2 * returned) * row
        shards = table.row_shards()
        if key.way == "replicated":
            return common + entries * per_entry + 4 * returned * row, update + 3 * table.rows * row
        if key.way == "rows":
            served = size * returned * (per_entry + 2 * row)
            return common + entries * per_entry, (served + update) / shards + size * _A_FEATURE
        # An owner pools a row for every bag of every rank, and then picks those that it returns.
        passes = 11 if key.way == "relayed" else 3
        served = size * (entries * per_entry + 3 * returned * row)
        return common, (served + update) / shards + size * (
            bags * row * passes + features * _A_FEATURE
        )

    def _transfers(self, table: Table, key: ChannelKey) -> list[tuple[float, float]]:
        """For each stage, the bytes that an owner exchanges inside its machine and outside it."""
        (size, local), machines = self.machines, self.machines.number()
        row, wide_row = (key.width * own.itemsize for own in (key.dtype, wide_type(key.dtype)))
        if key.way == "replicated":
            # A ring in each machine, and one between the machines for each rank's share.
            twice = 2 * table.rows * (wide_row + wide_type(key.dtype).itemsize)
            return [(twice * (1 - 1 / local), twice / local * (1 - 1 / machines))]
        shards, features = table.row_shards(), len(self.lookups[table.name])
        id_bytes = 8 if table.is_dynamic else index_type(shard_length(table.rows, shards)).itemsize
        returned = self._returned(table, key) / shards
        if key.way == "rows":
            each = returned * (id_bytes + row + wide_row) + _LENGTH_BYTES
            return [(each * (local - 1), each * (size - local))]
        bags = self.batch_size * features
        each = self._entries(table) / shards * id_bytes + bags * _LENGTH_BYTES
        if key.way == "bags":
            each += 2 * returned * row
            return [(each * (local - 1), each * (size - local))]
        return [
            (each * (local - 1), each * (size - local)),
            (2 * machines * bags * row * (local - 1), 0),
            (0, 2 * returned * row * (size - local)),
        ]


def _chance_of_an_entry(length: float, shards: int) -> float:
    """That a given shard holds an entry of a bag, whose length is `length` rounded up or down."""
    whole, part = divmod(length, 1)
    return 1 - (1 - 1 / shards) ** whole * (1 - part / shards)


@lru_cache(maxsize=4096)
def distinct_rows(rows: int, draws: float, skew: float) -> float:
    """How many differ among independent ids, if the k-th commonest has a chance of k ** -skew."""
    if rows == 0 or draws == 0:
        return 0
    # Rows of nearly one chance are taken together, in bands that grow with k.
    edges = np.unique(np.geomspace(1, float(rows) + 1, 200).round())
    counts, chances = np.diff(edges), np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -skew
    chances /= math.fsum(counts * chances)
    return min(math.fsum(counts * (1 - (1 - chances) ** draws)), draws)
