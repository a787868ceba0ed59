"""Tables and bags on the host.

Numbers are small multiples of 1/4, so that their sums are exact in float32 in any order, and one
lost entry among 100,000 still shows.
"""

import zlib
from dataclasses import dataclass

import numpy as np

LAYOUTS = ["fixed", "csr", "coo"]
POOLING_MODES = ["sum", "mean", "max"]
VARIANTS = [
    *(f"{layout}-{mode}" for layout in LAYOUTS for mode in POOLING_MODES),
    *(f"{layout}-{mode}-weighted" for layout in LAYOUTS for mode in ("sum", "mean")),
    "fixed-concat",
    "fixed-concat-weighted",
]


@dataclass
class Batch:
    indices: np.ndarray
    mode: str = "sum"
    offsets: np.ndarray | None = None
    bag_ids: np.ndarray | None = None
    batch_size: int | None = None
    weights: np.ndarray | None = None
    padding_idx: int | None = None
    partial: bool = False

    def on(self, target):
        """The keyword arguments of a call."""
        return {
            name: target.put(value) if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }

    @property
    def leading_shape(self):
        if self.offsets is not None:
            return (len(self.offsets) - 1,)
        if self.bag_ids is not None:
            return (self.batch_size,)
        return self.indices.shape if self.mode == "concat" else self.indices.shape[:-1]


def seeded(*parts):
    return np.random.default_rng(zlib.crc32(repr(parts).encode()))


def counting_table(width=4, rows=6):
    """Row r holds r + 1."""
    return np.repeat(np.arange(1, rows + 1, dtype=np.float32)[:, None], width, axis=1)


def small_integers(rng, shape, largest=8):
    return rng.integers(-largest, largest + 1, shape).astype(np.float64)


def make_table(rng, rows, width, variant="sum"):
    return small_integers(rng, (rows, width), 120 if "max" in variant else 8)


def skewed_rows(rng, num_rows, count):
    """A few rows take most of the lookups."""
    ranks = np.floor(float(num_rows) ** rng.random(count)).astype(np.int64) - 1
    return ranks * 7919 % num_rows


def make_batch(rng, variant, lengths, indices, padding_idx=None):
    """Bags of these lengths, which in the fixed layout are equal. Integer types are drawn."""
    layout, mode, *weighted = variant.split("-")
    lengths, indices = np.asarray(lengths, np.int64), np.array(indices, np.int64)

    def integers(values):
        fits = values.size == 0 or values.max() < 2**31
        return values.astype(np.int32 if fits and rng.random() < 0.5 else np.int64)

    if padding_idx is not None:
        indices[rng.random(indices.size) < 0.25] = padding_idx
    if layout == "fixed":
        indices = indices.reshape(len(lengths), lengths[0] if len(lengths) else 1)
    batch = Batch(integers(indices), mode, padding_idx=padding_idx)
    if layout == "csr":
        batch.offsets = integers(np.concatenate([[0], np.cumsum(lengths)]))
    if layout == "coo":
        batch.bag_ids = integers(rng.permutation(np.repeat(np.arange(len(lengths)), lengths)))
        batch.batch_size = len(lengths)
    if weighted:
        batch.weights = (rng.integers(0, 9, indices.shape) / 4).astype(np.float32)
    return batch


def random_batch(rng, variant, num_rows, bags=45, hotness=7, padding_idx=None):
    """In the ragged layouts, some bags are empty and one is long."""
    lengths = np.full(bags, hotness)
    if not variant.startswith("fixed"):
        lengths = rng.integers(0, 2 * hotness, bags) * (rng.random(bags) < 0.8)
        lengths[rng.integers(bags)] = 20 * hotness
    indices = skewed_rows(rng, num_rows, lengths.sum())
    return make_batch(rng, variant, lengths, indices, padding_idx)
