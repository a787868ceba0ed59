"""Drawn bags, for one table or a set."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ..ops.batches import LAYOUTS, POOLING_MODES, Batch, skewed_rows
from ..ops.bounds import sum_error, sum_type
from ..ops.reference import Reference, bag_of_each
from ..tables.sets import Model, set_bags
from ..targets import numpy_type

MODES = [*POOLING_MODES, "concat"]
LINEAR_MODES = ["sum", "mean", "concat"]
# Just past what one cluster sorts. The reference finds maxima a bag at a time, so those get fewer.
MOST_INDICES = 41_500
MOST_MAX_BAGS = 260


def cpu_edges(width, dtype):
    """The entries in a group, a chunk and a task of cpu/tuning.hpp, which go by a row's bytes."""
    row = width * numpy_type(dtype).itemsize
    chunk = max((64 << 10) // (row + 64), 64)
    return (16 << 10) // row, chunk, 2 * chunk, 3 * chunk, (256 << 10) // (row + 64), 2048, 40_960


def draw_lengths(draw, bags, most, edges=()):
    """Of ragged bags, with no more than `most` in all."""
    if bags == 0:
        return np.zeros(0, np.int64)
    rng, total = draw.rng, draw.size("nnz", 0, most, *edges)
    kind = draw.pick("lengths", ["even", "random", "one giant", "mostly empty", "on edges"])
    if kind == "on edges":
        # A bag's end is a step of a chunk too, hence the lengths just below an edge.
        unit = draw.size("length", 1, total // 2, *edges)
        cuts = np.minimum(np.cumsum(rng.choice([unit, unit, unit - 1, 0], bags - 1)), total)
    elif kind == "even":
        cuts = np.arange(1, bags) * total // bags
    elif kind == "random":
        cuts = rng.integers(0, total + 1, bags - 1)
    elif kind == "one giant":
        cuts = rng.integers(-(total // 16), total // 16 + 1, bags - 1) % (total + 1)
    else:
        cuts = rng.choice(np.r_[0, total, rng.integers(0, total + 1, 3)], bags - 1)
    return np.diff(np.sort(cuts), prepend=0, append=total)


def draw_rows(draw, num_rows, count):
    """`num_rows` is one number, or one for each index."""
    rng, num_rows = draw.rng, np.broadcast_to(np.asarray(num_rows, np.int64), count)
    kind = draw.pick("rows", ["uniform", "skewed", "last", "both ends", "sorted", "in turn"])
    if kind == "skewed":
        return skewed_rows(rng, int(num_rows.max(initial=1)), count) % num_rows
    if kind == "in turn":
        return np.arange(count) % num_rows
    if kind in ("last", "both ends"):
        return (num_rows - 1) * (kind == "last" or rng.integers(0, 2, count))
    fractions = rng.random(count)
    return ((np.sort(fractions) if kind == "sorted" else fractions) * num_rows).astype(np.int64)


def narrowed(draw, label, values):
    """In any integer type that holds them. Only the first two reach a kernel as they are."""
    dtype = draw.pick(f"{label} dtype", ["int64", "int32"] * 3 + ["int16", "uint8"])
    narrow = values.astype(dtype)
    return narrow if (narrow == values).all() else values


def draw_weights(draw, shape, is_exact):
    dtype = numpy_type(draw.dtype("weights dtype"))
    if not is_exact:
        return draw.rng.standard_normal(shape).astype(dtype)
    least = draw.pick("least weight, in quarters", [1, 0, -8])
    return (draw.rng.integers(least, 9, shape) / 4).astype(dtype)


def draw_batch(draw, rows, modes, most, *, is_exact=True, edges=(), layouts=LAYOUTS, is_set=False):
    """`rows` and `modes` have an entry for each feature."""
    rng, features, most = draw.rng, len(rows), min(max(most, 4), MOST_INDICES)
    if modes[0] == "concat":
        layouts = [one for one in layouts if one == "fixed" or (is_set and one == "csr")]
    layout = draw.pick("layout", layouts)
    most_bags = min(most, MOST_MAX_BAGS) if "max" in modes else most
    most_bags = min(most_bags, draw.pick("most bags", [5, 70, 520, MOST_INDICES]))
    samples = draw.size("bags", 0, most_bags // features, *edges)
    bags = samples * features
    if layout == "fixed":
        lengths = np.full(bags, hotness := draw.size("hotness", 0, most // max(bags, 1), *edges))
    else:
        lengths = draw_lengths(draw, bags, most, edges)
    owners = np.repeat(np.arange(bags), lengths)
    if layout == "coo":
        order = draw.pick("bag order", ["rising", "shuffled", "falling"])
        if order != "rising":
            owners = rng.permutation(owners) if order == "shuffled" else owners[::-1]
    indices = draw_rows(draw, np.asarray(rows)[owners // max(samples, 1)], len(owners))

    # A set has the modes, and even its concat has bags.
    batch = Batch(indices, "sum" if is_set else modes[0])
    if draw.maybe("padding", 3):
        batch.padding_idx = draw.pick("padding_idx", [-1, 0, rows[0] - 1, rows[0], 2**40])
        share = draw.pick("share of padding", [0.25, 0, 0.95, 1])
        indices[rng.random(len(indices)) < share] = batch.padding_idx
    if layout == "fixed":
        leading = (samples // 2, 2) if not is_set and samples % 4 == 2 else (bags,)
        indices = indices.reshape(*leading, hotness)
    elif layout == "coo":
        batch.bag_ids, batch.batch_size = narrowed(draw, "bag_ids", owners), bags
    else:
        batch.partial, before, after = draw.maybe("partial", 3), 0, 0
        if batch.partial:
            before, after = (draw.size(f"indices {end}", 0, 130) for end in ("before", "after"))
            # They are never followed, so they may be anything.
            indices = np.pad(indices, (before, after), constant_values=(-7, 2**31 - 1))
        batch.offsets = narrowed(draw, "offsets", before + np.r_[0, np.cumsum(lengths)])
    batch.indices = narrowed(draw, "indices", indices)
    if "max" not in modes and draw.maybe("weighted"):
        # An exact total keeps the error of a mean's divisor out of the bounds.
        batch.weights = draw_weights(draw, indices.shape, is_exact or "mean" in modes)
        if draw.maybe("absent entries weigh NaN"):
            is_absent = np.ones(indices.size, bool)
            is_absent[covered(batch)] = False
            batch.weights[is_absent.reshape(indices.shape) | (indices == batch.padding_idx)] = (
                np.nan
            )
    return batch


def bags_on(draw, batch, model=None):
    """The keyword arguments of a call, whose arrays may be misaligned or strided."""
    if draw.maybe("strided bags", 8):

        def put(values):
            return draw.target.put(np.repeat(values, 2, axis=-1))[..., ::2]
    else:
        put = draw.place("bags", has_gaps=False)
    target = SimpleNamespace(put=put)
    return set_bags(target, model, batch) if model else batch.on(target)


def covered(batch):
    """The positions that lie in a bag."""
    bags = np.prod(batch.leading_shape, dtype=int)
    return np.flatnonzero(bag_of_each(batch, bags) >= 0)


@dataclass
class Case:
    """A table on the host, and a batch for it."""

    table: np.ndarray
    batch: Batch
    dtype: str
    is_exact: bool

    @property
    def out_shape(self):
        return (*self.batch.leading_shape, self.table.shape[1])

    def reference(self):
        return Reference(self.batch, self.table)

    def error(self, exact, sums=None):
        is_exact = self.is_exact and self.batch.mode != "mean"
        return sum_error(exact, sums or sum_type(self.dtype), is_exact)

    def forward_error(self, exact):
        if self.batch.mode == "max":
            return np.zeros_like(exact.values)
        if self.is_exact and self.batch.mode == "mean":
            exact = exact._replace(terms=np.zeros_like(exact.terms))  # only the quotient rounds
        return self.error(exact)


def draw_case(draw, modes=MODES, *, is_exact=None, most=MOST_INDICES, work=None, layouts=LAYOUTS):
    work, mode, dtype = work or draw.work(), draw.pick("mode", modes), draw.dtype()
    is_exact = not draw.maybe("numbers that round", 3) if is_exact is None else is_exact
    width = draw.width(work)
    rows = draw.size("num_rows", 1, min(work // 2 // width, 4100))
    options = {"is_exact": is_exact, "edges": cpu_edges(width, dtype), "layouts": layouts}
    batch = draw_batch(draw, [rows], [mode], min(work // width, most), **options)
    return Case(draw.numbers((rows, width), dtype, is_exact), batch, dtype, is_exact)


def draw_model(draw, work, dtype, is_exact=True):
    """Some of its tables may have several features, and some none."""
    count = draw.pick("tables", [1, 2, 2, 3, 3, 5])
    features = draw.rng.integers(0, count, draw.pick("features", [1, 2, 3, 4, 7, 33])).tolist()
    modes = draw.pick("modes", ["sum", "mean", "sum+mean", "max", "sum+mean+max", "concat"])
    widths = [draw.width(work // len(features)) for _ in range(1 if modes == "concat" else count)]
    shapes = [
        (draw.size("num_rows", 1, min(work // count // width, 1030)), width)
        for width in (widths * count)[:count]
    ]
    tables = [draw.numbers(shape, dtype, is_exact) for shape in shapes]
    return Model(tables, features, draw.rng.choice(modes.split("+"), len(features)).tolist())


def draw_set_batch(draw, model, work, **options):
    rows, widths = zip(*(model.tables[table].shape for table in model.features), strict=True)
    return draw_batch(draw, rows, model.modes, work // max(widths), is_set=True, **options)
