"""The operations in plain float64 NumPy.

Each result comes with the number of `terms` behind it and their total size, its `scale`. A sum in
any order is within terms * scale * the unit roundoff of the exact one.
"""

import math
from typing import NamedTuple

import numpy as np


class Exact(NamedTuple):
    values: np.ndarray
    scale: np.ndarray
    terms: np.ndarray

    def reshape(self, shape):
        return Exact(*(part.reshape(shape) for part in self))


def sum_by(keys, terms, count):
    result = Exact(*np.zeros((3, count, terms.shape[1])))
    order = np.argsort(keys, kind="stable")
    used, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    if len(used):
        terms = terms[order]
        result.values[used] = np.add.reduceat(terms, starts)
        result.scale[used] = np.add.reduceat(np.abs(terms), starts)
        result.terms[used] = counts[:, None]
    return result


def bag_of_each(batch, bags):
    """-1 for positions in no bag."""
    positions = np.arange(batch.indices.size)
    if batch.offsets is not None:
        found = np.searchsorted(batch.offsets, positions, side="right") - 1
        return np.where(found < bags, found, -1)
    if batch.bag_ids is not None:
        return batch.bag_ids.astype(np.int64)
    return positions if batch.mode == "concat" else positions // max(batch.indices.shape[-1], 1)


class Reference:
    """Holds the entries that take part, in the input order. A table is needed only for values."""

    def __init__(self, batch, table=None):
        self.batch, self.table = batch, table
        self.bag_count = math.prod(batch.leading_shape)
        indices = batch.indices.ravel().astype(np.int64)
        bags = bag_of_each(batch, self.bag_count)
        self.positions = np.flatnonzero((bags >= 0) & (indices != batch.padding_idx))
        self.rows, self.bags = indices[self.positions], bags[self.positions]
        weights = np.ones(indices.size) if batch.weights is None else batch.weights.ravel()
        self.weights = weights[self.positions].astype(np.float64)
        self.inverse_totals = np.ones(self.bag_count)
        if batch.mode == "mean":
            totals = np.bincount(self.bags, self.weights, self.bag_count)
            self.inverse_totals = np.where(totals != 0, 1 / np.where(totals != 0, totals, 1), 0)
        self.factors = self.weights * self.inverse_totals[self.bags]
        self.shares = self._winners() if batch.mode == "max" else self.factors[:, None]

    def _winners(self):
        """For each entry and column, whether it is its bag's maximum."""
        won = np.zeros((len(self.rows), self.table.shape[1]), bool)
        order = np.argsort(self.bags, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(self.bags[order])) + 1):
            if len(members):
                values = self.table[self.rows[members]]
                best = np.where(np.isnan(values), -np.inf, values).argmax(axis=0)
                best[np.isnan(values[0])] = 0
                won[members[best], np.arange(won.shape[1])] = True
        return won

    def _weigh(self, terms):
        return np.where(self.shares, terms, 0) if self.batch.mode == "max" else terms * self.shares

    def forward(self):
        rows = self.table[self.rows]
        terms = self._weigh(rows) if self.batch.mode == "max" else rows * self.weights[:, None]
        out = sum_by(self.bags, terms, self.bag_count)
        out.values[...] *= self.inverse_totals[:, None]
        out.scale[...] *= np.abs(self.inverse_totals[:, None])
        return out.reshape((*self.batch.leading_shape, self.table.shape[1]))

    def _gradients(self, grad_output):
        return grad_output.reshape(self.bag_count, grad_output.shape[-1])[self.bags]

    def gradient_terms(self, grad_output):
        """What each entry adds to its row's gradient."""
        return self._weigh(self._gradients(grad_output))

    def compressed_backward(self, grad_output):
        rows, slots = np.unique(self.rows, return_inverse=True)
        return rows, sum_by(slots, self.gradient_terms(grad_output), len(rows))

    def backward(self, grad_output, num_rows):
        return sum_by(self.rows, self.gradient_terms(grad_output), num_rows)

    def weights_grad(self, grad_output):
        products = self.table[self.rows] * self._gradients(grad_output)
        dots, scale = products.sum(axis=1), np.abs(products).sum(axis=1)
        terms = np.full(len(dots), self.table.shape[1])
        if self.batch.mode == "mean":
            terms = terms + self._bag_total(np.ones(len(dots)))
            inverse = self.inverse_totals[self.bags]
            dots = (dots - self._bag_total(dots * self.factors)) * inverse
            scale = (scale + self._bag_total(scale * np.abs(self.factors))) * np.abs(inverse)
        result = Exact(*np.zeros((3, self.batch.indices.size)))
        for part, found in zip(result, (dots, scale, terms), strict=True):
            part[self.positions] = found
        return result.reshape(self.batch.indices.shape)

    def _bag_total(self, terms):
        return np.bincount(self.bags, terms, self.bag_count)[self.bags]

    def to_coo(self):
        order = np.argsort(self.rows, kind="stable")
        has_weights = self.batch.weights is not None or self.batch.mode == "mean"
        return self.rows[order], self.bags[order], self.factors[order] if has_weights else None
