"""Three named tables and their optimizer. Files in data/ were saved after steps 0 to 2 of these."""

import torch
from torch import nn

import cuembed
import cuembed.torch as ct

# Two have one shape, so that nothing but their names tells their states apart.
SHAPES = {"a": (8, 4), "b": (8, 4), "c": (11, 2)}


class Modules(nn.Module):
    def __init__(self, tables):
        super().__init__()
        bags = {
            name: ct.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum")
            for name, table in tables.items()
        }
        self.embedding_bags = nn.ModuleDict(bags)

    def forward(self, features):
        rows = features.values().view(len(features.keys()), -1, 2)
        return {name: self.embedding_bags[name](rows[i]) for i, name in enumerate(features.keys())}


def build(device, kind, order="abc", frozen=(), rule="Adam", **options):
    """`kind` may also be a placement."""
    tables = {
        name: (torch.arange(rows * width).view(rows, width) + ord(name)).sin()
        for name in order
        for rows, width in [SHAPES[name]]
    }
    if kind.endswith("_wise"):
        model = ct.ShardedEmbeddingBagCollection(tables, mode="sum", placement=kind, device=device)
    elif kind == "cached":
        cached = {name: cuembed.CachedTable(table, 4, device) for name, table in tables.items()}
        model = ct.EmbeddingBagCollection(cached, mode="sum")
    elif kind == "named modules":
        model = Modules(tables).to(device)
    else:
        model = ct.EmbeddingBagCollection(tables, mode="sum").to(device)
    for name in frozen:
        model.embedding_bags[name].requires_grad_(False)
    tables = model.named_parameters() if kind == "named modules" else model.parameters()
    if kind == "a group each":
        bags = model.embedding_bags.items()
        tables = [{"params": [bag.weight], "lr": 0.1 * (ord(name) - 96)} for name, bag in bags]
    if rule == "Adam":
        options.setdefault("eps", 0.01)
    return model, getattr(ct.optim, rule)(tables, 0.1, **options)


def train(model, optimizer, steps):
    """Every rank of a sharded model brings the same batch, so it trains as a plain one does."""
    names, device = sorted(model.embedding_bags), next(model.parameters()).device
    for step in steps:
        values = (torch.arange(len(names) * 4, device=device) ** 2 // 3 + step) % 8
        pooled = model(ct.KeyedBags(names, values, torch.arange(len(names) * 2 + 1).to(device) * 2))
        optimizer.zero_grad()
        sum((pooled[name] * (i + 1)).sin().sum() for i, name in enumerate(names)).backward()
        optimizer.step()
