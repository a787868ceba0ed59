"""The mean of a text's n-gram embeddings, then a linear layer and a softmax."""

import re
import zlib
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import QuantizedTable, forward, quantize, transpose
from .._tables.quantized import Quantization
from .._types import Array
from ..optim import RowwiseAdagrad
from .device import Device

TABLE_ROWS = 1 << 18
WIDTH = 32
_TABLE_RATE = 0.3
_LAYER_RATE = 0.002


def _row(ngram: str) -> int:
    return zlib.crc32(ngram.encode()) % TABLE_ROWS


@cache
def _rows_of_word(word: str) -> list[int]:
    marked = f"<{word}>"
    return [_row(word), *(_row(marked[i : i + 4]) for i in range(len(marked) - 3))]


def hash_ngrams(text: str) -> list[int]:
    """The table rows of a text's words, pairs of words and runs of four letters."""
    words = re.findall(r"[a-z0-9]+", text)
    pairs = [_row(f"{first} {second}") for first, second in pairwise(words)]
    return pairs + [row for word in words for row in _rows_of_word(word)]


class Batch(NamedTuple):
    indices: Array
    offsets: Array
    one_hot: Array


class Classifier:
    def __init__(self, device: Device, classes: int) -> None:
        self._device = device
        layer = np.random.default_rng(0).normal(0, WIDTH**-0.5, (WIDTH, classes))
        self._layer = device.put(layer.astype(np.float32))
        self._table = device.put(np.zeros((TABLE_ROWS, WIDTH), np.float32))
        self._optimizer = RowwiseAdagrad(self._table, _TABLE_RATE, eps=1e-3)

    def make_batch(self, bags: list[list[int]], labels: NDArray[np.int64]) -> Batch:
        indices = np.array([row for bag in bags for row in bag], np.int32)
        offsets = np.cumsum([0, *map(len, bags)])
        one_hot = np.eye(self._layer.shape[1], dtype=np.float32)[labels]
        return Batch(*map(self._device.put, (indices, offsets, one_hot)))

    def quantized(self, format: Quantization) -> QuantizedTable:
        return quantize(self._table, format)

    def predict(self, batch: Batch, table: QuantizedTable | None = None) -> list[int]:
        pooled = forward(table or self._table, batch.indices, batch.offsets, mode="mean")
        return list((pooled @ self._layer).argmax(1).tolist())

    def train(self, batch: Batch) -> Array:
        """Takes one step, and gives the total of the batch's losses."""
        xp = self._device.xp
        pooled = forward(self._table, batch.indices, batch.offsets, mode="mean")
        scores = pooled @ self._layer
        scores -= xp.amax(scores, 1)[:, None]
        log_chances = scores - xp.log(xp.exp(scores).sum(1))[:, None]
        grad_scores = xp.exp(log_chances) - batch.one_hot

        t = transpose(batch.indices, batch.offsets, num_rows=TABLE_ROWS, mode="mean")
        self._optimizer.step(grad_scores @ self._layer.T, t)
        self._layer -= _LAYER_RATE * (pooled.T @ grad_scores)
        return -(log_chances * batch.one_hot).sum()
