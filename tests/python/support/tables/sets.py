"""A batch for a set of tables, and its results from the reference for one table."""

from dataclasses import dataclass

import numpy as np

import cuembed

from ..ops.batches import Batch, make_batch, make_table, seeded, skewed_rows, small_integers
from ..ops.checks import Stages, assert_rounded, check_compressed, dirty_memory
from ..ops.reference import Exact, Reference, bag_of_each, sum_by

WIDTHS = [1, 2, 3, 8, 50, 128, 132, 257, 1028, 4096]


@dataclass
class Model:
    """Tables on the host, and each feature's table and mode."""

    tables: list
    features: list
    modes: list
    padding: list | None = None

    def on(self, target, dtype="float32", place=None):
        tables = [(place or target.put)(table, dtype) for table in self.tables]
        return cuembed.TableSet(
            tables, mode=self.modes, features=self.features, padding_idx=self.padding
        )

    def has_exact_sums(self, table):
        return (table, "mean") not in zip(self.features, self.modes, strict=True)


def make_model(rng, shapes, modes="sum", features=None):
    """`modes`, joined by "+", go round the features."""
    features = list(range(len(shapes)) if features is None else features)
    cycle = modes.split("+")
    tables = [make_table(rng, rows, width, modes) for rows, width in shapes]
    return Model(tables, features, [cycle[f % len(cycle)] for f in range(len(features))])


def make_set_batch(rng, model, layout, lengths, *, weighted=False, padding_idx=None):
    """`lengths` is [features, batch]."""
    indices = [
        skewed_rows(rng, len(model.tables[table]), int(np.sum(own)))
        for table, own in zip(model.features, lengths, strict=True)
    ]
    variant = f"{layout}-sum-weighted" if weighted else f"{layout}-sum"
    batch = make_batch(rng, variant, np.ravel(lengths), np.concatenate(indices), padding_idx)
    if layout == "coo":
        # The bag ids came shuffled, so each feature's indices move to where its bags are.
        features = batch.bag_ids // np.shape(lengths)[1]
        batch.indices[np.argsort(features, kind="stable")] = batch.indices.copy()
    return batch


def random_set_batch(rng, model, layout, samples=13, hotness=4, **options):
    """In the ragged layouts, some bags are empty and one is long."""
    lengths = np.full((len(model.features), samples), hotness)
    if layout != "fixed":
        lengths = rng.integers(0, 2 * hotness, lengths.shape) * (rng.random(lengths.shape) < 0.8)
        lengths.flat[rng.integers(lengths.size)] = 20 * hotness
    return make_set_batch(rng, model, layout, lengths, **options)


def set_bags(target, model, batch):
    """The keyword arguments of a set's call."""
    bags = batch.on(target)
    del bags["mode"]
    if batch.batch_size is not None:
        bags["batch_size"] = batch.batch_size // len(model.features)
    return bags


class SetReference:
    def __init__(self, model, batch):
        self.model, self.is_concat = model, model.modes[0] == "concat"
        bag_count = batch.leading_shape[0]
        samples = bag_count // len(model.features)
        bags = bag_of_each(batch, bag_count)
        self.parts, column = [], 0  # each feature's reference, and its place in the output
        for feature, (number, mode) in enumerate(zip(model.features, model.modes, strict=True)):
            table, first_bag = model.tables[number], feature * samples
            at = np.flatnonzero((bags >= first_bag) & (bags < first_bag + samples))
            padding_idx = model.padding[number] if model.padding else batch.padding_idx
            own = Batch(batch.indices.ravel()[at], mode, padding_idx=padding_idx)
            if batch.weights is not None:
                own.weights = batch.weights.ravel()[at]
            if not self.is_concat:
                own.bag_ids, own.batch_size = bags[at] - first_bag, samples
            place = at if self.is_concat else np.s_[:, column : column + table.shape[1]]
            self.parts.append((Reference(own, table), place))
            column += table.shape[1]
        self.shape = (batch.indices.size, table.shape[1]) if self.is_concat else (samples, column)

    def forward(self):
        out = Exact(*np.zeros((3, *self.shape)))
        for reference, place in self.parts:
            own = reference.forward()
            out.values[place], out.scale[place] = own.values, own.scale
        return out

    def compressed_backward(self, grad_output):
        """The named rows of each table, and their gradient."""
        entries = [[(np.zeros(0, np.int64), table[:0])] for table in self.model.tables]
        for number, (reference, place) in zip(self.model.features, self.parts, strict=True):
            entries[number].append((reference.rows, reference.gradient_terms(grad_output[place])))
        grads = []
        for own in entries:
            indices, terms = map(np.concatenate, zip(*own, strict=True))
            rows, slots = np.unique(indices, return_inverse=True)
            grads.append((rows, sum_by(slots, terms, len(rows))))
        return grads


def check_set(target, model, batch, dtype="float32", place=None, tables=None):
    """Checks forward and every form of backward on one batch. `dtype` is the set's type."""
    reference = SetReference(model, batch)
    gradient = small_integers(seeded(reference.shape), reference.shape, 4)
    expected_out, expected_grads = reference.forward(), reference.compressed_backward(gradient)
    tables, bags = tables or model.on(target, dtype, place), set_bags(target, model, batch)
    our_gradient = (place or target.put)(gradient, dtype)
    stage = Stages()

    def check_out(name, out):
        with stage(f"{name}, with widths {[t.shape[1] for t in model.tables[:12]]}"):
            exact = "mean" not in model.modes
            assert_rounded(target, out, expected_out, dtype, sums_are_exact=exact)

    def check_grads(name, grads, start=0, capacity=None):
        for number, (grad, (rows, exact)) in enumerate(zip(grads, expected_grads, strict=True)):
            shape = model.tables[number].shape
            options = {"sums_are_exact": model.has_exact_sums(number)}
            with stage(f"{name}, table {number} of {shape}"):
                if isinstance(grad, cuembed.SparseGrad):
                    assert grad.shape == shape
                    spare = 0 if capacity is None else capacity - len(rows)
                    check_compressed(target, grad, rows, exact, dtype, spare=spare, **options)
                    continue
                full = Exact(*np.zeros((3, *shape)))
                for whole, part in zip(full, exact, strict=True):
                    whole[rows] = part
                full = Exact(full.values + start, full.scale + start, full.terms)
                assert_rounded(target, grad, full, dtype, **options)

    with dirty_memory(our_gradient):
        check_out("forward", tables.forward(**bags))
        out, t = tables.forward(**bags, return_transpose=True)
        check_out("forward with its transpose", out)
        check_grads("full backward", tables.backward(our_gradient, t))
        check_grads("compressed backward", tables.backward(our_gradient, t, compressed=True))
        if "max" not in model.modes:
            t = tables.transpose(**bags)
        capacity = max(len(rows) for rows, _ in expected_grads) + 3
        grads = tables.backward(our_gradient, t, compressed=True, capacity=capacity)
        check_grads("backward of transpose, with a capacity", grads, capacity=capacity)
        grads = [target.put(np.full(table.shape, 3), dtype) for table in model.tables]
        tables.backward(our_gradient, t, out=grads, accumulate=True)
        check_grads("accumulated backward", grads, start=3)
    stage.finish()
