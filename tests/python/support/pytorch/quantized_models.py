"""A model with every kind of embedding module, quantized and beside its twin of floats."""

import copy

import torch
from torch import nn

import cuembed
import cuembed.torch as ct

from .torch_models import FEATURES, ROWS, WIDTH, bags, collection, unit_normal

# Each collection is left with a table of floats.
FORMATS = {"tokens": "int8", "bags": "fp8_e4m3", "users": "int4", "tags": "int4", "words": "int8"}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(ROWS, WIDTH, padding_idx=1)
        self.bags = nn.EmbeddingBag(ROWS, WIDTH, mode="mean", padding_idx=2)
        self.pooled = collection(torch.get_default_device())
        self.sequences = ct.EmbeddingCollection(
            {"items": unit_normal(ROWS, 4), "words": unit_normal(ROWS, 4, padding_idx=0)},
            features={"seen": "items", "tag": "words"},
        )

    def forward(self, indices, offsets):
        batch = ct.KeyedBags(list(FEATURES), indices, offsets)
        sequences = self.sequences(batch)
        return (
            self.tokens(indices),
            self.bags(indices, offsets[:-1]),
            self.pooled(batch).values(),
            sequences["seen"].values(),
            sequences["tag"].values(),
        )


def inputs(device, seed=0, nnz=50):
    return bags(device, seed, 5 * len(FEATURES), nnz)


def quantized_twins(device, format):
    """The second has the numbers that the first one's tables stand for."""
    torch.manual_seed(0)
    reference = Everything().to(device).eval()
    ours = ct.quantize_tables(copy.deepcopy(reference), format)
    for own, floats in zip(ours.parameters(), reference.parameters(), strict=True):
        if hasattr(own, "table"):
            floats.data = cuembed.quantize(floats.detach(), own.table.format).dequantize()
    return ours, reference
