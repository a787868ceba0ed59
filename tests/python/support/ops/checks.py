"""Compares results with the reference, and says where they differ."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cuembed
from cuembed._frameworks import FRAMEWORKS

from ..targets import numpy_type, type_name
from .batches import seeded, small_integers
from .reference import Exact, Reference


def assert_matches(got, expected, allowed=0):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    with np.errstate(invalid="ignore"):
        right = (got == expected) | (np.abs(got - expected) <= allowed)
    wrong = np.argwhere(~(right | (np.isnan(got) & np.isnan(expected))))
    if len(wrong):
        first = [
            f"{at.tolist()} is {got[tuple(at)]}, not {expected[tuple(at)]}" for at in wrong[:4]
        ]
        raise AssertionError(
            f"{len(wrong)} wrong in shape {got.shape}, from {wrong.min(axis=0)} to "
            f"{wrong.max(axis=0)}: {'; '.join(first)}"
        )


def assert_rows(target, array, numbers, width=4):
    """Each of `numbers` stands for a whole row."""
    assert_matches(target.get(array), np.repeat(np.array(numbers, float)[..., None], width, -1))


def assert_rounded(target, array, exact, dtype, *, sums_are_exact):
    """`array` is `exact`, summed in float32 (float64 for such a type) and rounded once."""
    assert type_name(array) == dtype
    if sums_are_exact:
        with np.errstate(over="ignore"):
            rounded = exact.values.astype(numpy_type(dtype)).astype(np.float64)
        return assert_matches(target.get(array), rounded)
    result = ml_dtypes.finfo(numpy_type(dtype))
    sums = np.finfo(np.float64 if dtype == "float64" else np.float32)
    rounding = np.abs(exact.values) * float(result.eps) + float(result.smallest_subnormal)
    # Each addition rounds, here and in the reference, and so do a product and a quotient.
    roundoff = float(sums.eps + np.finfo(np.float64).eps) / 2
    allowed = rounding / 2 + (exact.terms + 3) * roundoff * exact.scale
    return assert_matches(target.get(array), exact.values, allowed)


@contextmanager
def reported(error, match):
    """The calls inside raise `error`: at once on the CPU, and by `synchronize` on a GPU."""
    with pytest.raises(error, match=match) as caught:
        yield caught
        cuembed.synchronize()


@contextmanager
def dirty_memory(example):
    """Fills what the library allocates with junk, where a recycled block may hold the answer."""
    adapter = FRAMEWORKS.adapter_of(example)
    allocate = adapter.empty

    def empty(like, shape, dtype):
        array = allocate(like, shape, dtype)
        if adapter.is_mutable:
            array[...] = float("nan") if "float" in type_name(array) else 113
        return array

    # Without its types, no allocation goes round the adapter.
    direct = adapter.direct_calls(type(example))
    direct_types = direct.dtypes if direct else {}
    with mock.patch.object(adapter, "empty", empty), mock.patch.dict(direct_types, clear=True):
        yield


class Stages:
    """Runs every stage of a check, so that one fault does not hide the state of the others."""

    def __init__(self):
        self.failures = []

    @contextmanager
    def __call__(self, name):
        try:
            yield
        except AssertionError as error:
            self.failures.append(f"{name}: {error}")

    def finish(self):
        if self.failures:
            lines = [*self.failures[:16], f"{len(self.failures)} failed in all"]
            pytest.fail("\n".join(lines), pytrace=False)


def check_coo(target, t, reference):
    rows, bag_ids, weights = t.to_coo()
    expected_rows, expected_bags, factors = reference.to_coo()
    assert_matches(target.get(rows), expected_rows)
    assert_matches(target.get(bag_ids), expected_bags)
    assert (weights is None) == (factors is None)
    if weights is not None:
        assert_matches(target.get(weights), factors, np.abs(factors) * 2.0**-23)


def check_compressed(target, grad, rows, exact, dtype, *, spare=0, sums_are_exact=True):
    assert_matches(target.get(grad.count), len(rows))
    assert_matches(target.get(grad.rows), np.pad(rows, (0, spare), constant_values=-1))
    padded = Exact(*(np.pad(part, ((0, spare), (0, 0))) for part in exact))
    assert_rounded(target, grad.values, padded, dtype, sums_are_exact=sums_are_exact)


def check_step(target, table, batch, dtype="float32", *, place=None, sums_are_exact=True):
    """Checks every operation on one batch. `place` lays the table and the gradient out."""
    place = place or target.put
    num_rows, width = table.shape
    reference = Reference(batch, table)
    gradient = small_integers(seeded(table.shape), (*batch.leading_shape, width), 4)
    exact = {"sums_are_exact": sums_are_exact and batch.mode != "mean"}
    our_table, our_gradient, bags = place(table, dtype), place(gradient, dtype), batch.on(target)
    expected_out = reference.forward()
    if sums_are_exact:
        expected_out = expected_out._replace(terms=0)  # a mean then rounds only its quotient
    rows, expected_values = reference.compressed_backward(gradient)
    stage = Stages()

    with dirty_memory(our_table):
        with stage("forward"):
            out = cuembed.forward(our_table, **bags)
            assert_rounded(target, out, expected_out, dtype, **exact)
        out, t = cuembed.forward(our_table, **bags, return_transpose=True)
        with stage("forward with its transpose"):
            assert_rounded(target, out, expected_out, dtype, **exact)
        with stage("to_coo of forward's transpose"):
            check_coo(target, t, reference)
        with stage("full backward"):
            grad = cuembed.backward(our_gradient, t)
            assert_rounded(target, grad, reference.backward(gradient, num_rows), dtype, **exact)
        with stage("compressed backward"):
            grad = cuembed.backward(our_gradient, t, compressed=True)
            check_compressed(target, grad, rows, expected_values, dtype, **exact)
        if batch.mode != "max":
            t = cuembed.transpose(**bags, num_rows=num_rows)
            with stage("to_coo of transpose"):
                check_coo(target, t, reference)
            with stage("weights_grad"):
                grad = cuembed.weights_grad(our_gradient, our_table, **bags)
                assert_rounded(
                    target,
                    grad,
                    reference.weights_grad(gradient),
                    dtype if batch.weights is None else type_name(bags["weights"]),
                    **exact,
                )
        with stage("backward with a capacity"):
            grad = cuembed.backward(our_gradient, t, compressed=True, capacity=len(rows) + 37)
            check_compressed(target, grad, rows, expected_values, dtype, spare=37, **exact)
    stage.finish()
