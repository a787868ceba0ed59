"""JAX's table sets and optimizers that a release pickled go on training in every later one.

Never rewrite a file in data/. For a new release, run this as a module with that release's number.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from cuembed.jax import TableSet, optim  # noqa: E402

DATA = Path(__file__).parents[1] / "data"
RULES = ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "RowwiseAdam", "Ftrl"]


def step(optimizer, tables, state):
    indices = np.int32([[[1, 3]], [[0, 2]], [[2, 2]]])
    pooled, t = tables.forward(indices, return_transpose=True)
    return optimizer.step(tables, state, pooled + 1, t)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("path", sorted(DATA.glob("jax_tables_*.pkl")), ids=lambda path: path.stem)
def test_training_goes_on_as_in_the_release(jax_target, path, rule):
    optimizer, stored, expected = pickle.loads(path.read_bytes())[rule]
    found = step(optimizer, *jax.device_put(stored, jax_target.device))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


def todays_objects(rule):
    """An optimizer, with its tables and state after one step and after two, as NumPy arrays."""
    rows = jax.numpy.arange(8.0).reshape(4, 2) / 8
    tables = TableSet(
        {"user": rows, "item": -rows[:3, :1]},
        mode=["sum", "mean", "sum"],
        features=["user", "item", "item"],
        padding_idx={"user": 3},
    )
    optimizer = getattr(optim, rule)(0.125, **({"momentum": 0.5} if rule == "SGD" else {}))
    stored = step(optimizer, tables, optimizer.init(tables))
    return optimizer, *jax.tree.map(np.array, (stored, step(optimizer, *stored)))


if __name__ == "__main__":
    with (DATA / f"jax_tables_{sys.argv[1]}.pkl").open("xb") as file:
        pickle.dump({rule: todays_objects(rule) for rule in RULES}, file)
