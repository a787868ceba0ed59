"""A sharded collection and its twin in one process, which every rank builds for itself."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from cuembed.torch import (
    EmbeddingBagCollection,
    KeyedBags,
    Placement,
    ShardedEmbeddingBagCollection,
    optim,
)

# "few" has fewer rows than there are ranks, and "tags" a width that no count of ranks divides.
TABLES = {"users": (41, 8), "films": (30, 12), "few": (2, 4), "tags": (17, 7)}
FEATURES = {"seen": "films", "user": "users", "tag": "tags", "bought": "films", "flag": "few"}
MODES = {"users": "sum", "films": "mean", "few": "sum", "tags": "mean"}
BAGS, ROWS = (partial(Placement, exchange=own) for own in ("bags", "rows"))
PLACEMENTS = {
    "table_wise": BAGS("table_wise"),
    "row_wise": BAGS("row_wise"),
    "column_wise": BAGS("column_wise"),
    "replicated": "replicated",
    "mixed": {
        "users": BAGS("column_wise"),
        "films": BAGS("row_wise"),
        "few": "replicated",
        "tags": ROWS("table_wise"),
    },
    "distinct": {
        "users": ROWS("table_wise"),
        "films": ROWS("row_wise"),
        "few": ROWS("row_wise"),
        "tags": ROWS("column_wise"),
    },
}
ONE_RANK = ["gloo-cpu-1", pytest.param("nccl-cuda-1", marks=pytest.mark.gpu)]
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad": partial(optim.Adagrad, lr=0.1, eps=1e-3),
    "rowwise": partial(optim.RowwiseAdagrad, lr=0.1, eps=1e-3),
    "adam": partial(optim.Adam, lr=0.05, eps=1e-3),
    "rowwise_adam": partial(optim.RowwiseAdam, lr=0.05, eps=1e-3),
    "ftrl": partial(optim.Ftrl, lr=0.1, l1=0.01),
}


def whole_tables(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(s, generator=generator).to(dtype) for name, s in TABLES.items()}


def sharded(device, placement, mode=MODES, dtype=torch.float32, **options):
    placement = PLACEMENTS[placement] if isinstance(placement, str) else placement
    return ShardedEmbeddingBagCollection(
        whole_tables(dtype),
        mode=mode,
        features=FEATURES,
        placement=placement,
        device=device,
        **options,
    )


def single(device, mode=MODES, dtype=torch.float32):
    tables = {name: table.to(device) for name, table in whole_tables(dtype).items()}
    return EmbeddingBagCollection(tables, mode=mode, features=FEATURES)


def size_on(rank, step):
    """Uneven, and in turn each rank has no sample."""
    return (3 * rank + 5 * step + 4) % 7 if rank != step % 5 - 1 else 0


def draw(device, rank, step, size=None, weighted=False, longest=5, keys=tuple(FEATURES)):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    size = size_on(rank, step) if size is None else size
    lengths = torch.randint(longest + 1, (len(keys), size), generator=generator)
    values = torch.cat(
        [
            torch.randint(TABLES[FEATURES.get(key, "few")][0], (int(n),), generator=generator)
            for key, n in zip(keys, lengths.sum(1), strict=True)
        ]
    )
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    weights = torch.rand(len(values), generator=generator).add(0.1).to(device) if weighted else None
    return KeyedBags(keys, values.to(device), offsets.to(device), weights)


def loss_of(pooled):
    values = pooled.values().float()
    return (values * torch.arange(values.shape[1], device=values.device).cos()).sin().sum()


def step_sharded(ours, optimizer, batch_of):
    optimizer.zero_grad()
    loss_of(ours(batch_of(dist.get_rank()))).backward()
    optimizer.step()


def step_single(alone, optimizer, batch_of, ranks=None):
    ranks = ranks or dist.get_world_size()
    optimizer.zero_grad()
    (sum(loss_of(alone(batch_of(rank))) for rank in range(ranks)) / ranks).backward()
    optimizer.step()


def part_of(whole, ours, name):
    """By torch.chunk, and not by the library's own arithmetic."""
    kind, ranks = ours.plan[name].kind, ours.plan[name].ranks
    if dist.get_rank() not in ranks:
        return whole[:0]
    axis = {"row_wise": 0, "column_wise": 1}.get(kind)
    if axis is None:
        return whole
    return [*whole.chunk(len(ranks), axis), *[whole[:0]] * len(ranks)][ranks.index(dist.get_rank())]


def assert_same_tables(ours, alone, **tolerance):
    for name, bag in ours.embedding_bags.items():
        expected = part_of(alone.embedding_bags[name].weight, ours, name)
        assert_close(bag.weight, expected, **(tolerance or {"rtol": 1e-5, "atol": 1e-5}))
