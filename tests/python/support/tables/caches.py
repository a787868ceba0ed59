"""Cached tables beside plain twins, which they must match bit for bit."""

import numpy as np

import cuembed

from ..optim.rules import RULES
from ..targets import numpy_type


def device_of(target):
    return "cuda" if target.on_gpu else "cpu"


def cache_on(target, host, cache_rows):
    return cuembed.CachedTable(host, cache_rows, device_of(target))


def twins(target, rng, shape, cache_rows, dtype="float32"):
    """Random numbers, whose sums show any change of their order."""
    host = rng.standard_normal(shape).astype(numpy_type(dtype))
    return target.put(host), cache_on(target, host, cache_rows)


def optimizer_for(rule, table, **options):
    name, hyperparameters = RULES[rule]
    return getattr(cuembed.optim, name)(table, 0.125, **hyperparameters, **options)


def to_host(array):
    if isinstance(array, cuembed.CachedTable):
        array.flush()
        array = array.host_table
    if hasattr(array, "detach"):
        return array.detach().cpu().double().numpy()
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(np.float64)


def assert_same(found, expected):
    np.testing.assert_array_equal(to_host(found), to_host(expected))


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert list(found) == list(expected)
    for key in expected:
        assert_same(found[key], expected[key])


def look_up(target, table, rows):
    rows = target.put(np.asarray(rows, np.int64))
    return target.get(cuembed.forward(table, rows, mode="concat"))


def counted(cached, work):
    """What `work` adds to the statistics."""
    before = cached.stats()
    work()
    return {name: count - before[name] for name, count in cached.stats().items()}
