"""Looks for the placements with the shortest modelled step that fit in memory.

Tables are dealt out, the heaviest first, and then taken back and placed again one by one. A channel
has a cost of its own, which no single table repays, so all are first taken to be free. Afterwards
each is closed if its tables do better without it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..placement import Placement, Table
from ..topology import ChannelKey
from .costs import Model
from .options import Shape

# A choice weighs what it adds to the busiest rank against what it adds to the mean. Early tables
# should not be spread thin only because the other ranks are still idle, so a rank may count as busy
# only past the load that is to be expected in the end. Each start has that weight and that factor.
_STARTS = ((0.5, 1), (0.9, 0.5), (0.1, 0), (0.9, 0))
# Many tables even out by themselves, so they get fewer starts.
_MOST_DEALT = 800
_LATER_WEIGHT = 0.95
_MOST_ROUNDS = 3
# Among equal choices, this makes a table go to the least loaded ranks.
_TIE = 1e-4

# The rows of `_Search.loads`. Those of the channels' links follow.
_MEMORY, _KERNELS, _FIRST_CHANNEL = range(3)


class _Options(NamedTuple):
    """Every placement of one table. The arrays have a number for each."""

    shapes: Sequence[Shape]
    shape: Any
    # How often the shape is moved.
    moves: Any
    channel: Any
    memory: Any
    common_kernels: Any
    kernels: Any
    links: Any
    # Its kernels and links, as a mean over all ranks.
    mean: Any
    # The ranks of each, laid end to end, and the channel beside each of those.
    counts: Any
    starts: Any
    ranks: Any
    ranks_channel: Any


def search(
    model: Model, tables: Sequence[Table], shapes: Mapping[str, Sequence[Shape]], memory: float
) -> list[Placement]:
    """The placement of each table. If none fit in `memory`, it is those that come closest."""
    state = _Search(model, tables, shapes, memory)
    results = []
    for weight, factor in _STARTS[: max(1, _MOST_DEALT // len(tables))]:
        state.restore({})
        state.deal(state.order, weight, factor)
        state.improve(state.order)
        state.close_channels(may_open_others=True)
        state.close_channels(may_open_others=False)
        state.improve(state.order)
        results.append((state.objective(), dict(state.chosen)))
    chosen = min(results, key=lambda result: result[0])[1]
    return [
        own.shapes[own.shape[chosen[number]]].moved(int(own.moves[chosen[number]]))
        for number, own in enumerate(state.options)
    ]


class _Search:
    def __init__(
        self,
        model: Model,
        tables: Sequence[Table],
        shapes: Mapping[str, Sequence[Shape]],
        memory: float,
    ) -> None:
        self._model, self._limit, self._size = model, memory, model.machines.world_size
        self._channels: dict[ChannelKey, int] = {}
        self._layouts: dict[object, tuple[Any, ...]] = {}
        self.options = [self._options_of(table, shapes[table.name]) for table in tables]
        fixed = [sum(model.channel_seconds(key)) for key in self._channels]
        self._fixed = np.array([0, 0, *fixed])
        self.loads = np.zeros((len(self._fixed), self._size))
        # The kernels that every rank has, which `loads` leaves out.
        self._common = 0.0
        # By the table's number, the number of its option.
        self.chosen: dict[int, int] = {}
        self._is_open = np.ones(len(self._fixed), bool)
        self.order = sorted(range(len(tables)), key=self._priority)

    def objective(self) -> tuple[float, float]:
        """The bytes that do not fit, and then the seconds of a step."""
        peaks = self.loads.max(1)
        step = self._common + peaks[_KERNELS:].sum() + self._fixed[self._used_channels()].sum()
        return max(round(peaks[_MEMORY] - self._limit), 0), float(step)

    def restore(self, chosen: Mapping[int, int]) -> None:
        for table, option in list(self.chosen.items()):
            if chosen.get(table) != option:
                self._remove(table)
        for table in chosen.keys() - self.chosen.keys():
            self._add(table, chosen[table])
        if not chosen:
            self._is_open[:] = True

    def deal(self, tables: Sequence[int], weight: float, factor: float = 0) -> None:
        floor = factor * self._expected_loads(tables) if factor else 0
        # Room is kept for the tables that are still to come, at their most even.
        least = [self.options[table].memory.min() for table in tables]
        reserved = sum(least)
        for table, own in zip(tables, least, strict=True):
            reserved -= own
            peaks = np.maximum(self.loads.max(1), floor)
            self._add(table, self._best(self.options[table], weight, peaks, self._limit - reserved))

    def improve(self, tables: Iterable[int]) -> None:
        free = [t for t in tables if len(self.options[t].shape) > 1]
        for _ in range(_MOST_ROUNDS):
            before = self.objective(), dict(self.chosen)
            for table in free:
                self._remove(table)
                self.deal([table], _LATER_WEIGHT)
            if self.objective() >= before[0]:
                return self.restore(before[1])

    def close_channels(self, may_open_others: bool) -> None:
        self._is_open[:] = may_open_others
        self._is_open[self._used_channels()] = True
        for channel in sorted(self._used_channels(), key=lambda own: self.loads[own].sum()):
            before = self.objective(), dict(self.chosen)
            tables = [t for t in self.order if self.options[t].channel[self.chosen[t]] == channel]
            for table in tables:
                self._remove(table)
            self._is_open[channel] = False
            self.deal(tables, *_STARTS[0])
            self.improve(tables)
            if self.objective() >= before[0]:
                self._is_open[channel] = True
                self.restore(before[1])

    def _priority(self, table: int) -> tuple[bool, float]:
        own = self.options[table]
        is_large = own.memory.max() > self._limit / 2
        return len(own.shape) > 1, -(own.mean.min() + is_large * own.memory.max())

    def _expected_loads(self, tables: Sequence[int]) -> Any:
        """The mean loads once these tables have taken the open options that add least to them."""
        loads = self.loads.mean(1)
        for own in map(self.options.__getitem__, tables):
            option = np.argmin(own.mean + ~self._is_open[own.channel])
            share = own.counts[option] / self._size
            loads[_KERNELS] += own.kernels[option] * share
            loads[own.channel[option]] += own.links[option] * share
        return loads

    def _used_channels(self) -> list[int]:
        return sorted({self.options[t].channel[option] for t, option in self.chosen.items()})

    def _best(self, own: _Options, weight: float, peaks: Any, limit: float) -> int:
        loads = self.loads
        memory, kernels = np.maximum.reduceat(loads[:_FIRST_CHANNEL, own.ranks], own.starts, axis=1)
        links = np.maximum.reduceat(loads[own.ranks_channel, own.ranks], own.starts)
        rise = np.maximum(kernels + own.kernels - peaks[_KERNELS], 0) + own.common_kernels
        rise += np.maximum(links + own.links - peaks[own.channel], 0)
        score = weight * rise + (1 - weight) * own.mean
        score += _TIE * (kernels + links + memory / self._limit * (own.mean + _TIE))
        # Seconds are small numbers here, so these two outweigh any time.
        score += 1e3 * ~self._is_open[own.channel]
        excess = np.minimum(memory + own.memory - limit, own.memory)
        return int(np.argmin(score + 1e6 * np.where(excess > 0.5, 1 + excess / self._limit, 0)))

    def _add(self, table: int, option: int, sign: int = 1) -> None:
        own = self.options[table]
        ranks = own.ranks[own.starts[option] :][: own.counts[option]]
        self.loads[_MEMORY, ranks] += sign * own.memory[option]
        self._common += sign * own.common_kernels[option]
        self.loads[_KERNELS, ranks] += sign * own.kernels[option]
        self.loads[own.channel[option], ranks] += sign * own.links[option]
        self.chosen[table] = option

    def _remove(self, table: int) -> None:
        self._add(table, self.chosen[table], -1)
        del self.chosen[table]

    def _options_of(self, table: Table, shapes: Sequence[Shape]) -> _Options:
        costs = [self._model.cost(table._replace(placement=own.placement)) for own in shapes]
        channels = [
            self._channels.setdefault(cost.channel, _FIRST_CHANNEL + len(self._channels))
            for cost in costs
        ]
        # Tables of one width have the same arrays of ranks, which are the large ones.
        key = tuple(shapes), tuple(channels)
        if key not in self._layouts:
            self._layouts[key] = self._layout(shapes, channels)
        shape, moves, *ranks = self._layouts[key]
        figures = np.array([(c.memory, c.common_kernels, c.kernels, c.links) for c in costs])
        memory, common, kernels, links = figures[shape].T
        mean = common + (kernels + links) * ranks[0] / self._size
        channel = np.array(channels)[shape]
        return _Options(shapes, shape, moves, channel, memory, common, kernels, links, mean, *ranks)

    def _layout(self, shapes: Sequence[Shape], channels: Sequence[int]) -> tuple[Any, ...]:
        pairs = [(n, k) for n, own in enumerate(shapes) for k in range(self._size // own.stride)]
        ranks = [np.add(shapes[n].placement.ranks, k * shapes[n].stride) for n, k in pairs]
        (shape, moves), counts = np.array(pairs).T, np.array(list(map(len, ranks)))
        beside = np.repeat(np.array(channels)[shape], counts)
        return shape, moves, counts, counts.cumsum() - counts, np.concatenate(ranks), beside
