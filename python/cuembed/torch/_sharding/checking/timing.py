"""Measures the links, and times a recommender's tables under several plans."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import optim
from ..._keyed import KeyedBags
from ..collection import ShardedEmbeddingBagCollection
from ..peers import Peers
from ..placement import Placement
from ..planning.costs import Estimate
from ..topology import Topology

_WIDTH = 64
# By how much each table has fewer rows than the largest, and the length of its bags.
_TABLES = ((1, 1), (1, 4), (1, 40), (4, 1), (4, 10), (64, 1), (64, 6), (4096, 2))
_LARGE_PRIME = 2_654_435_761
_PLANS = {
    "the planner's": None,
    "table_wise, bags": Placement("table_wise", exchange="bags"),
    "row_wise, bags": Placement("row_wise", exchange="bags"),
    "row_wise, rows": Placement("row_wise", exchange="rows"),
}


class Timing(NamedTuple):
    # In seconds, on the slowest rank.
    plain: float
    prefetched: float
    # The bytes that a rank sends in a step, as the mean over the ranks.
    sent: float
    estimate: Estimate


def _seconds(peers: Peers, work: Callable[[], object], repeats: int) -> float:
    """A call's time in a loop, until the slowest rank has ended it. The median of three loops."""

    def meet() -> float:
        peers.add_up(torch.zeros(1, device=peers.device)).wait().item()
        return time.perf_counter()

    times = []
    for count in (2, repeats, repeats, repeats):
        start = meet()
        for _ in range(count):
            work()
        times.append((meet() - start) / count)
    return max(peers.gather(statistics.median(times[1:])))


def measure_topology(peers: Peers, local: int, batch: int) -> Topology:
    """It sends each rank as much as four tables' results for that batch."""

    def swap(are_wanted: list[bool], count: int, repeats: int) -> tuple[int, float]:
        sizes = [count * (rank != peers.rank and own) for rank, own in enumerate(are_wanted)]
        sent = torch.ones(sum(sizes), dtype=torch.float32, device=peers.device)
        return sent.nbytes, _seconds(peers, partial(peers.swap, sent, sizes, sizes), repeats)

    latency, rates = swap([True] * peers.size, 1, 20)[1], {}
    are_near = [rank // local == peers.rank // local for rank in range(peers.size)]
    links = {"inside": are_near} if local > 1 else {}
    if local < peers.size:
        links["between"] = [not own for own in are_near]
    for name, are_wanted in links.items():
        size, seconds = swap(are_wanted, 4 * batch * _WIDTH, 3)
        rates[name] = size / max(seconds - latency, seconds / 2)
    source = torch.ones(1 << (26 if peers.device.type == "cuda" else 23), device=peers.device)
    copy = partial(torch.empty_like(source).copy_, source)
    rates["memory_bandwidth"] = 2 * source.nbytes / _seconds(peers, copy, 10)
    rounded = {name: float(f"{own:.3g}") for name, own in (rates | {"latency": latency}).items()}
    return Topology(local, **rounded)


def time_all(
    peers: Peers, topology: Topology, batch: int, rows: int, steps: int
) -> Iterator[tuple[str, Timing]]:
    shapes = {f"t{n}": (max(rows // fewer, 2), _WIDTH) for n, (fewer, _) in enumerate(_TABLES)}
    lookups = {name: length for name, (_, length) in zip(shapes, _TABLES, strict=True)}
    generator = torch.Generator().manual_seed(peers.rank)
    batches = [_draw(shapes, lookups, batch, generator).to(peers.device) for _ in range(2)]
    options = {
        "lookups": lookups,
        "batch_size": batch,
        "topology": topology,
        "device": peers.device,
    }
    for label, placement in _PLANS.items():
        tables = ShardedEmbeddingBagCollection(shapes, mode="sum", placement=placement, **options)
        yield label, _time(peers, tables, batches, steps)


def _time(peers: Peers, tables: Any, batches: list[KeyedBags], steps: int) -> Timing:
    optimizer = optim.RowwiseAdagrad(tables.parameters(), 1e-3)
    grad = torch.randn_like(tables(batches[0]).values())

    def step(prefetches: bool) -> None:
        pooled = tables(batches[0])
        batches.reverse()
        if prefetches:
            tables.prefetch(batches[0])
        pooled.values().backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    before = tables._peers.bytes_sent
    step(False)
    sent = statistics.mean(peers.gather(tables._peers.bytes_sent - before))
    times = [_seconds(peers, partial(step, own), steps) for own in (False, True)]
    return Timing(times[0], times[1], sent, tables.plan.estimate())


def _draw(
    shapes: Any, lookups: dict[str, int], batch: int, generator: torch.Generator
) -> KeyedBags:
    """The k-th commonest id has a chance near 1 / k, and the common ones lie all over the table."""
    ids = []
    for name, (rows, _) in shapes.items():
        chances = torch.rand(batch * lookups[name], dtype=torch.float64, generator=generator)
        ids.append(((rows + 1) ** chances - 1).long() * _LARGE_PRIME % rows)
    lengths = torch.tensor(list(lookups.values())).repeat_interleave(batch)
    return KeyedBags(list(shapes), torch.cat(ids), lengths=lengths)
