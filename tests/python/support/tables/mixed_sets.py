"""Table sets whose tables differ in kind.

A kind is a float type or a quantized format. A float type may follow "cached " or "misaligned ".
"""

import numpy as np

import cuembed

from ..optim.updates import make_optimizer, padded_rows
from ..targets import numpy_type
from .caches import assert_same, assert_same_state, cache_on
from .packing import FORMATS, random_table
from .sets import make_model, set_bags


def set_type(kinds):
    types = {"float32" if kind in FORMATS else kind.split()[-1] for kind in kinds}
    return types.pop() if len(types) == 1 else "float64" if "float64" in types else "float32"


def uncached(kinds):
    return [kind.removeprefix("cached ") for kind in kinds]


def put_table(target, values, kind):
    storage, _, dtype = kind.rpartition(" ")
    if storage == "cached":
        return cache_on(target, values.astype(numpy_type(dtype)), len(values) // 3 + 1)
    return (padded_rows(target, 1, 2) if storage == "misaligned" else target.put)(values, dtype)


def put_set(target, model, kinds):
    tables = [put_table(target, *pair) for pair in zip(model.tables, kinds, strict=True)]
    return cuembed.TableSet(tables, mode=model.modes, features=model.features)


def mixed_set(target, rng, kinds, shapes, modes, features=None):
    """A model and its table set, in which some tables may be quantized."""
    model, tables = make_model(rng, shapes, modes, features), []
    for number, (kind, shape) in enumerate(zip(kinds, shapes, strict=True)):
        if kind in FORMATS:
            table, model.tables[number] = random_table(target, rng, kind, *shape)
        else:
            table = put_table(target, model.tables[number], kind)
        tables.append(table)
    return model, cuembed.TableSet(tables, mode=model.modes, features=model.features)


def check_cached_like_plain(target, rng, model, kinds, batch, rule):
    """A step and an `apply` give a set with cached tables the bits that plain ones get."""
    sets = put_set(target, model, kinds), put_set(target, model, uncached(kinds))
    opts = [make_optimizer(rule, tables, seed=5) for tables in sets]
    bags, gradient = set_bags(target, model, batch), None
    for tables, opt in zip(sets, opts, strict=True):
        out, t = tables.forward(**bags, return_transpose=True)
        if gradient is None:
            gradient = target.put(rng.standard_normal(out.shape), set_type(kinds))
        opt.step(gradient, t)
        opt.apply(tables.backward(gradient, t, compressed=True))
    assert_same_tables(*sets)
    assert_same_state(*opts)
    assert not np.array_equal(target.get(sets[1].forward(**bags)), target.get(out))


def assert_same_tables(found, expected):
    for pair in zip(found.tables.values(), expected.tables.values(), strict=True):
        assert_same(*pair)
