"""Trains small tables under every placement, beside a plain collection on all ranks' batches."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import optim
from ..._collection import EmbeddingBagCollection
from ..._keyed import KeyedBags
from ..._unpooled.collection import EmbeddingCollection
from ..collection import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
from ..peers import Peers
from ..placement import EXCHANGES, KINDS, Placement
from ..topology import Topology

# The tables' numbers are about 1, and a wrong row or a lost update would show as 0.01 or more.
TOLERANCE = 1e-4

_SHAPES = {"users": (1009, 16), "items": (301, 16), "tags": (11, 6)}
_FEATURES = {"user": "users", "seen": "items", "bought": "items", "tag": "tags"}
_MODES = {"users": "sum", "items": "mean", "tags": "sum"}
_STEPS = 3


def compare_all(peers: Peers, local: int) -> Iterator[tuple[str, float]]:
    """The name of each placement, and the largest difference on any rank."""
    cases: dict[str, Any] = {"the planner's": None, "replicated": "replicated"}
    for kind in KINDS[:-1]:
        cases |= {f"{kind}, {own}": Placement(kind, exchange=own) for own in EXCHANGES}
    for label, placement in [*cases.items(), ("unpooled", "row_wise")]:
        difference = _compare(peers, label != "unpooled", placement, Topology(local))
        yield label, max(peers.gather(math.inf if math.isnan(difference) else difference))


def _compare(peers: Peers, is_pooled: bool, placement: Any, topology: Topology) -> float:
    generator, device = torch.Generator().manual_seed(0), peers.device
    tables = {
        name: torch.randn(own, generator=generator).to(device) for name, own in _SHAPES.items()
    }
    options: dict[str, Any] = {"features": _FEATURES} | ({"mode": _MODES} if is_pooled else {})
    sharded: Any = ShardedEmbeddingBagCollection if is_pooled else ShardedEmbeddingCollection
    ours = sharded(tables, placement=placement, topology=topology, device=device, **options)
    plain = (EmbeddingBagCollection if is_pooled else EmbeddingCollection)(tables, **options)
    optimizers = [optim.Adagrad(own.parameters(), 0.1, eps=1) for own in (ours, plain)]
    differences = []
    for step in range(_STEPS):
        batches = [_draw(rank, generator, step == 1).to(device) for rank in range(peers.size)]
        if step == 2:
            ours.prefetch(batches[peers.rank])
        found, expected = _flat(ours(batches[peers.rank])), [_flat(plain(own)) for own in batches]
        differences.append(found.detach() - expected[peers.rank].detach())
        found.sin().sum().backward()
        (torch.cat(expected).sin().sum() / peers.size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for own, whole in zip(ours._table_modules().values(), plain.parameters(), strict=True):
        differences.append((own.weight - own._shard.cut(whole)).detach().flatten())
    return float(torch.cat(differences).abs().max())


def _draw(rank: int, generator: torch.Generator, is_weighted: bool) -> KeyedBags:
    """The ranks' batches differ in size, and some bags are empty."""
    lengths = torch.randint(5, (len(_FEATURES), 8 + 5 * (rank % 3)), generator=generator)
    pairs = zip(_FEATURES.values(), lengths.sum(1).tolist(), strict=True)
    ids = torch.cat([torch.randint(_SHAPES[own][0], (n,), generator=generator) for own, n in pairs])
    weights = torch.rand(len(ids), generator=generator) + 0.5 if is_weighted else None
    return KeyedBags(list(_FEATURES), ids, weights=weights, lengths=lengths)


def _flat(results: Any) -> Tensor:
    each = results.values() if isinstance(results, dict) else [results]
    return torch.cat([own.values().flatten() for own in each])
