"""A plain top-k: all the scores in float64, and a stable sort."""

import numpy as np

from .checks import assert_matches


def all_scores(table, queries, metric="dot"):
    table, queries = np.asarray(table, float), np.atleast_2d(np.asarray(queries, float))
    with np.errstate(invalid="ignore", divide="ignore"):
        # BLAS may skip a product with zero, and lose its NaN.
        scores = np.einsum("qc,rc->qr", queries, table)
        if metric == "dot":
            return scores
        of_queries, of_rows = (
            np.linalg.norm(queries, axis=1)[:, None],
            np.linalg.norm(table, axis=1),
        )
        return np.where((of_queries == 0) | (of_rows == 0), 0, scores / of_queries / of_rows)


def best_rows(scores, k, allow=None, exclude=None):
    """The scores, rows and counts that `top_k` is to return. NumPy sorts NaN last."""
    best, rows = np.full((len(scores), k), -np.inf), np.full((len(scores), k), -1)
    for query, own in enumerate(scores):
        stays = np.ones(len(own), bool) if allow is None else np.array(allow)
        if exclude is not None:
            stays[exclude[0][exclude[1][query] : exclude[1][query + 1]]] = False
        left = np.flatnonzero(stays)
        order = left[np.argsort(-own[left], kind="stable")[:k]]
        best[query, : len(order)], rows[query, : len(order)] = own[order], order
    return best, rows, (rows >= 0).sum(1)


def assert_same_results(target, results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert_matches(target.get(got), wanted)


def assert_close_results(target, results, scores, allowed):
    """For scores that are rounded, so that rows whose scores are close may change places."""
    best, rows = map(target.get, results)
    assert_matches(best, best_rows(scores, rows.shape[1])[0], allowed)
    assert_matches(best, np.take_along_axis(scores, rows, 1), allowed)
    steps = np.diff(best)
    assert ((steps < 0) | ((steps == 0) & (np.diff(rows) > 0))).all()


def bags_of(lists):
    offsets = np.cumsum([0, *map(len, lists)])
    return np.concatenate([np.asarray(bag, np.int64) for bag in lists]), offsets
