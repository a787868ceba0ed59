"""16-bit tables keep small updates on average. Every limit is five standard deviations."""

import numpy as np
import pytest
from support.ops.checks import assert_matches

import cuembed

SHAPE = (128, 256)


def nudge(target, opt, amount, shape=SHAPE):
    """Adds `amount` to every weight, at a rate of 1."""
    t = cuembed.transpose(target.put([np.arange(shape[0])]), num_rows=shape[0], mode="sum")
    opt.step(target.put(np.full((1, shape[1]), -amount), "float32"), t)


def assert_chance(events, chance):
    assert abs(events.mean() - chance) <= 5 * np.sqrt(chance * (1 - chance) / events.size)


def coin_tosses(target, shape=SHAPE, steps=1, **options):
    """Which weights round up from half way, in the last of `steps`."""
    table = target.put(np.ones(shape), "bfloat16")
    opt = cuembed.optim.SGD(table, 1.0, **options)
    for _ in range(steps):
        table[...] = 1
        nudge(target, opt, 2.0**-8, shape)
    return target.get(table) > 1


def test_10_000_tiny_updates_move_a_bfloat16_row_by_their_sum(backend):
    steps, spacing, chance = 10_000, 2.0**-7, 2.0**-8
    table = backend.put(np.ones((3, 1024)), "bfloat16")
    opt = cuembed.optim.SGD(table, spacing * chance)
    t = cuembed.transpose(backend.put([[1]]), num_rows=3, mode="sum")
    gradient = backend.put(-np.ones((1, 1024)), "bfloat16")
    for _ in range(steps):
        opt.step(gradient, t)
    moves = (backend.get(table) - 1) / spacing
    spread = np.sqrt(steps * chance * (1 - chance))
    assert abs(moves[1].mean() - steps * chance) < 5 * spread / np.sqrt(1024)
    assert abs(moves[1].std() - spread) < 5 * spread / np.sqrt(2 * 1024)
    assert not moves[[0, 2]].any()


@pytest.mark.parametrize("chance", [0, 1 / 64, 0.5, 0.875])
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        ("bfloat16", 1, 2.0**-7),
        ("bfloat16", 1, -(2.0**-8)),
        ("bfloat16", -3 * 2.0**-100, 2.0**-106),
        ("float16", 1, 2.0**-10),
        ("float16", -2048, 1),
        ("float16", 0, -(2.0**-24)),
        ("float16", 3 * 2.0**-24, 2.0**-24),
        ("float16", 2.0**-14, -(2.0**-24)),
    ],
)
def test_a_weight_goes_to_a_neighbour_without_bias(backend, dtype, start, spacing, chance):
    table = backend.put(np.full(SHAPE, start), dtype)
    nudge(backend, cuembed.optim.SGD(table, 1.0), chance * spacing)
    moves = (backend.get(table) - start) / spacing
    assert set(np.unique(moves)) <= {0, 1}
    assert_chance(moves, chance)


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2.0**-7), ("float16", 2.0**-10)])
@pytest.mark.parametrize("share", [0.4, 0.6])
def test_rounding_to_nearest_on_request(backend, dtype, spacing, share):
    table = backend.put(np.ones(SHAPE), dtype)
    nudge(backend, cuembed.optim.SGD(table, 1.0, stochastic_rounding=False), share * spacing)
    assert_matches(backend.get(table), np.full(SHAPE, 1 + round(share) * spacing))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_infinities_and_nan_stay_what_they_are(backend, dtype):
    values = np.tile([np.inf, -np.inf, np.nan, 0], (SHAPE[0], SHAPE[1] // 4))
    table = backend.put(values, dtype)
    nudge(backend, cuembed.optim.SGD(table, 1.0), 0)
    assert_matches(backend.get(table), values)


def test_a_seed_repeats(backend):
    assert_matches(*(coin_tosses(backend, steps=2, seed=7).astype(int) for _ in range(2)))


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 2**32}, {"steps": 2}], ids=str)
def test_another_seed_or_step_is_independent(backend, change):
    assert_chance(coin_tosses(backend) == coin_tosses(backend, **change), 0.5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("distance", [1, 2, 8, 32])
def test_rows_and_columns_are_independent(backend, axis, distance):
    tosses = np.moveaxis(coin_tosses(backend), axis, 0)
    assert_chance(tosses[distance:] == tosses[:-distance], 0.5)


@pytest.mark.parametrize("width", [1, 7, 50, 132])
def test_the_noise_does_not_depend_on_the_width_of_the_loads(backend, width):
    narrow = coin_tosses(backend, (SHAPE[0], width))
    assert_matches(narrow.astype(int), coin_tosses(backend)[:, :width].astype(int))


@pytest.mark.parametrize("call", ["step", "apply"])
def test_each_table_of_a_set_has_its_own_noise(backend, call):
    arrays = [backend.put(np.ones(SHAPE), "bfloat16") for _ in range(2)]
    tables = cuembed.TableSet(arrays, mode="sum")
    t = tables.transpose(backend.put([np.arange(SHAPE[0])] * 2))
    gradient = backend.put(np.full((1, 2 * SHAPE[1]), -(2.0**-8)), "float32")
    opt = cuembed.optim.SGD(tables, 1.0)
    opt.step(gradient, t) if call == "step" else opt.apply(tables.backward(gradient, t))
    first, second = (backend.get(array) > 1 for array in arrays)
    assert_chance(second, 0.5)
    assert_chance(first == second, 0.5)
