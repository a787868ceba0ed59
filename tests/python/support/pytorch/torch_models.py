"""Small PyTorch models and batches, and their twins on cuembed."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import cuembed.torch

ROWS, WIDTH = 30, 8


class Model(nn.Module):
    """Uses a plain table twice, and a pooled one with learned weights."""

    def __init__(self, **options):
        super().__init__()
        self.tokens = nn.Embedding(ROWS, WIDTH, padding_idx=1, **options)
        self.bags = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", **options)
        self.gate = nn.Parameter(torch.randn(ROWS))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, tokens, indices, offsets):
        pooled = self.bags(indices, offsets, self.gate[indices])
        return self.head((self.tokens(tokens).sum(1) * self.tokens(tokens[:, 0]) + pooled).tanh())

    def tables(self):
        return [self.tokens.weight, self.bags.weight]


def twins(device, **options):
    """PyTorch's model, and the same on cuembed."""
    torch.manual_seed(0)
    theirs = Model(**options).to(device)
    return theirs, cuembed.torch.convert(copy.deepcopy(theirs))


def bags(device, seed=0, count=6, nnz=20, rows=ROWS):
    """Indices, and offsets with their closing entry."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(rows, (nnz,), generator=generator)
    offsets = torch.randint(nnz + 1, (count + 1,), generator=generator).sort().values
    offsets[0], offsets[-1] = 0, nnz
    return indices.to(device), offsets.to(device)


def batch(device, seed=0, size=6, nnz=20):
    indices, offsets = bags(device, seed, size, nnz)
    tokens = torch.randint(ROWS, (size, 4), generator=torch.Generator().manual_seed(seed + 99))
    return tokens.to(device), indices, offsets[:-1].clone()


def loss(model, inputs):
    return model(*inputs).float().square().sum()


def assert_same_gradients(ours, theirs):
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert own.grad.is_sparse == other.grad.is_sparse
        assert_close(own.grad.to_dense(), other.grad.to_dense(), rtol=1e-4, atol=1e-5)


def assert_same_parameters(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def assert_same_step(ours, theirs, inputs, run=None):
    """`run` is a wrapped or compiled form of `ours`."""
    ours.zero_grad()
    theirs.zero_grad()
    found, expected = loss(ours if run is None else run, inputs), loss(theirs, inputs)
    assert_close(found, expected)
    found.backward()
    expected.backward()
    assert_same_gradients(ours, theirs)


TABLES = {"users": (ROWS, 4), "films": (ROWS + 5, 8), "tags": (ROWS, 3)}
FEATURES = {"user": "users", "seen": "films", "bought": "films", "tag": "tags"}


def unit_normal(rows, width, **options):
    return cuembed.torch.TableConfig(rows, width, init=cuembed.init.Normal(1), **options)


def collection(device, mode="sum", **options):
    torch.manual_seed(0)
    tables = {name: unit_normal(*shape) for name, shape in TABLES.items()}
    return cuembed.torch.EmbeddingBagCollection(
        tables, mode=mode, features=FEATURES, device=device, **options
    )


def keyed_bags(device, seed=0, keys=tuple(FEATURES), size=5, nnz=50, weights=None):
    return cuembed.torch.KeyedBags(keys, *bags(device, seed, len(keys) * size, nnz), weights)


class Separate(nn.Module):
    """What a collection computes, with one of PyTorch's modules for each table."""

    def __init__(self, ours, sparse=False):
        super().__init__()
        self.embedding_bags = nn.ModuleDict()
        for name, bag in ours.embedding_bags.items():
            self.embedding_bags[name] = nn.EmbeddingBag.from_pretrained(
                bag.weight.detach().clone(), freeze=False, mode=bag.mode, sparse=sparse
            )

    def forward(self, features):
        keys, offsets, weights = features.keys(), features.offsets(), features.weights_or_none()
        size = (len(offsets) - 1) // len(keys)
        pooled = []
        for feature, table in FEATURES.items():
            cuts = offsets[keys.index(feature) * size :][: size + 1]
            own = slice(int(cuts[0]), int(cuts[-1]))
            factors = None if weights is None else weights[own]
            bag = self.embedding_bags[table]
            pooled.append(bag(features.values()[own], cuts[:-1] - cuts[0], factors))
        return torch.cat(pooled, dim=1)
