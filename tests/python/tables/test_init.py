"""Initializers: their numbers, and what those depend on."""

import hashlib
import pickle
import tracemalloc

import numpy as np
import pytest
from support.ops.layouts import put_with_gaps
from support.targets import FLOATS, numpy_type

import cuembed
from cuembed.init import Constant, Normal, Uniform

RANDOM = [Uniform(-0.5, 2), Normal(0.25, mean=1)]


def drawn(init, rows, width, dtype="float64", seed=3, name="items", **options):
    return init.fill(np.empty((rows, width), numpy_type(dtype)), seed=seed, name=name, **options)


def splitmix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def random_words(row, pairs, seed=3, name="items"):
    key = splitmix(seed)
    for letter in name.encode():
        key = splitmix(key ^ letter)
    start = splitmix(key ^ splitmix(row))
    words = [splitmix((start + pair * 0x9E3779B97F4A7C15) % 2**64) for pair in range(pairs)]
    return np.array([[word % 2**32, word >> 32] for word in words])


def test_the_numbers_are_those_of_splitmix_and_box_muller():
    low, high = random_words(5, 2000).T
    uniform = (np.stack([low, high], axis=1).ravel() + 0.5) / 2**32
    assert (drawn(Uniform(0, 1), 6, 4000)[5] == uniform).all()

    fraction = (high >> 1).astype(np.float32) * np.float32(2**-31) + np.float32(2**-32)
    angle = ((low >> 2) - 2**29) * np.pi / 2**31
    point = np.stack([np.cos(angle) * (1 - 2 * (low & 1)), np.sin(angle)], axis=1)
    point = np.where((low & 2 > 0)[:, None], point[:, ::-1], point)
    normal = np.sqrt(-2 * np.log(fraction.astype(float)))[:, None] * point
    np.testing.assert_allclose(drawn(Normal(1), 6, 4000)[5], normal.ravel(), rtol=5e-7)


def test_the_bits_never_change(backend):
    table = Normal(0.1, 0.5).fill(backend.nans((1000, 67)), seed=1, name="é")
    assert hashlib.sha256(backend.download(table).tobytes()).hexdigest()[:16] == "d32c27ebaa7b923c"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("init", [*RANDOM, Constant(0.1)], ids=repr)
@pytest.mark.parametrize("width", [1, 2, 7, 8, 45, 300])
def test_every_type_and_width_has_the_same_numbers(backend, init, dtype, width):
    expected = drawn(init, 70, 300)[:50, :width]
    if dtype != "float64":
        expected = expected.astype(np.float32).astype(numpy_type(dtype))
    table, _ = put_with_gaps(backend, np.full((50, width), np.nan), dtype, 3, 1)
    assert init.fill(table, seed=3, name="items") is table
    assert (backend.get(table) == expected.astype(float)).all()


def test_only_the_view_is_written(mutable):
    whole = mutable.put(np.zeros((6, 9)), "float32")
    Constant(2).fill(whole[1::2, 1:4], seed=0, name="")
    expected = np.zeros((6, 9))
    expected[1::2, 1:4] = 2
    assert (mutable.get(whole) == expected).all()
    Normal(1).fill(whole[:0], seed=0, name="")


@pytest.mark.parametrize("init", RANDOM, ids=repr)
def test_a_shard_has_the_rows_of_the_whole_table(backend, init):
    whole = drawn(init, 40, 6)
    for first, step in [(7, 1), (2, 3), (39, -2)]:
        part = backend.nans((10, 6), "float64")
        init.fill(part, seed=3, name="items", first_row=first, row_step=step)
        assert (backend.get(part) == whole[first::step][:10]).all()


def test_every_64_bit_pattern_is_an_id():
    rows = drawn(Uniform(0, 1), 3, 2, first_row=2**64 - 2)
    assert (rows == drawn(Uniform(0, 1), 3, 2, first_row=np.int64(-2))).all()
    assert (rows[1] == (random_words(2**64 - 1, 1)[0] + 0.5) / 2**32).all()
    assert (rows[2] == drawn(Uniform(0, 1), 1, 2)).all()
    assert (rows[2] != drawn(Uniform(0, 1), 1, 2, first_row=2**32)).all()


def test_threads_change_nothing(set_threads):
    tables = []
    for count in (1, 3):
        set_threads(count)
        tables.append(drawn(Normal(1), 20_000, 16))
    assert (tables[0] == tables[1]).all()


def test_the_numbers_are_distributed_as_asked_and_independent():
    uniform, normal = (drawn(init, 20_000, 10) for init in RANDOM)
    assert -0.5 <= uniform.min() < -0.499 and 1.999 < uniform.max() <= 2
    assert abs(uniform.mean() - 0.75) < 0.01
    quantiles = np.quantile((normal - 1) / 0.25, [0.00135, 0.1587, 0.5, 0.8413, 0.99865])
    np.testing.assert_allclose(quantiles, [-3, -1, 0, 1, 3], atol=0.06)
    others = [drawn(RANDOM[1], 20_000, 10, **o) for o in ({"seed": 4}, {"name": "itemt"})]
    columns = np.hstack([normal, np.roll(normal, 1, axis=0), *others])
    assert np.abs(np.corrcoef(columns.T) - np.eye(40)).max() < 0.035


def test_no_temporary_is_made():
    table = np.empty((20_000, 16), np.float16)
    tracemalloc.start()
    Normal(1).fill(table, seed=0, name="a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 20


def test_a_cached_table_is_filled_behind_its_cache_too():
    cached = cuembed.CachedTable(np.zeros((64, 4), np.float32), 32, "cpu")
    out, t = cuembed.forward(cached, [[3]], mode="sum", return_transpose=True)
    cuembed.optim.SGD(cached, 1.0).step(out + 1, t)
    Constant(9).fill(cached, seed=0, name="a")
    assert cuembed.forward(cached, [[3]], mode="sum").tolist() == [[9] * 4]


def test_autograd_learns_of_the_write(pytorch):
    weight = pytorch.put(np.ones((2, 2)), "float32").requires_grad_()
    loss = (weight * weight).sum()
    with pytorch.xp.no_grad():
        Normal(1).fill(weight, seed=0, name="a")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_initializers_are_values():
    assert pickle.loads(pickle.dumps(RANDOM)) == RANDOM
    assert {Uniform(0, 1), Uniform(np.float32(0), 1.0), Normal(0, 1)} == {
        Uniform(0, 1),
        Normal(0, 1),
    }


def test_bad_arguments_are_named_and_nothing_is_written(backend):
    table = backend.put(np.ones((3, 4)), "float16")
    frozen = np.ones((3, 4))
    frozen.flags.writeable = False

    def fill(init=RANDOM[0], target=table, **options):
        return lambda: init.fill(target, **{"seed": 0, "name": "a", **options})

    for error, message, call in [
        (ValueError, "low is 2.0, which is above high", lambda: Uniform(2, 1)),
        (ValueError, "std is -1.0", lambda: Normal(-1)),
        (ValueError, "value is nan", lambda: Constant(float("nan"))),
        (TypeError, "mean is '0'", lambda: Normal(1, "0")),
        (ValueError, "too large for the table's type", fill(Normal(1e4))),
        (ValueError, "too large for the table's type", fill(Constant(-7e4))),
        (ValueError, "not all finite", fill(Uniform(-1e308, 1e308))),
        (TypeError, "seed has type float", fill(seed=1.0)),
        (ValueError, "first_row is .* 64 bits", fill(first_row=2**64)),
        (TypeError, "name has type NoneType", fill(name=None)),
        (ValueError, "table is read-only", fill(target=frozen)),
        (ValueError, "never copied", fill(target=table.T)),
        (ValueError, r"table has shape \(4,\)", fill(target=table[0])),
        (TypeError, "table has type int64", fill(target=backend.put([[1]]))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (backend.get(table) == 1).all()
