"""Pickles of the core package that a release wrote open in every later one."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import cuembed

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def stored():
    return pickle.loads((DATA / "core_pickles_1.pkl").read_bytes())


def test_pickled_public_functions_and_classes_are_todays(stored):
    assert len(stored["names"]) >= 20
    assert stored["names"] == {name: getattr(cuembed, name) for name in stored["names"]}


def test_a_pickled_sparse_gradient_keeps_its_rows(stored):
    expected = np.repeat([[1], [1], [0], [0], [2], [0]], 2, axis=1)
    for grad in (stored["grad"], pickle.loads(pickle.dumps(stored["grad"]))):
        np.testing.assert_array_equal((grad + grad).to_dense(), 2 * expected)
