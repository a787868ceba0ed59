"""`step` follows its formula on the named rows, and leaves the bits of all others."""

import numpy as np
import pytest
from support.ops.batches import (
    VARIANTS,
    counting_table,
    make_batch,
    make_table,
    random_batch,
    seeded,
    skewed_rows,
)
from support.ops.checks import assert_matches, assert_rows
from support.optim.rules import ROW_RULES, RULES
from support.optim.updates import Training, check_table_steps, make_optimizer, padded_rows
from support.tables.sets import WIDTHS
from support.targets import FLOATS

import cuembed

EVERY_RULE = [*RULES, "rowwise", "adam"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(backend, width, dtype):
    rng, rows = seeded(width), 12 if width > 1000 else 90
    batch = random_batch(rng, "csr-sum", rows - 2, bags=12)
    check_table_steps(backend, EVERY_RULE, make_table(rng, rows, width), batch, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [31, 32, 33, 62, 64, 66, 124, 248, 256, 264])
def test_rows_of_about_32_loads(backend, width, dtype):
    rng = seeded(width)
    batch = random_batch(rng, "csr-sum-weighted", 60, bags=100)
    check_table_steps(backend, [*ROW_RULES, "rowwise"], make_table(rng, 70, width), batch, dtype)


@pytest.mark.parametrize(("width", "dtype"), [(3, "float64"), (16, "float16"), (132, "float32")])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_transpose(backend, variant, width, dtype):
    rng = seeded(variant)
    batch = random_batch(rng, variant, 50, padding_idx=0)
    table = make_table(rng, 60, width, variant)
    check_table_steps(backend, ["sgd", "rowwise", "adam"], table, batch, dtype)


@pytest.mark.parametrize("spread", ["one_row", "skewed", "even"])
@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [
        (1, 8, "float32"),
        (33, 50, "float16"),
        (4_097, 3, "float64"),
        (200_000, 1, "float32"),
        (200_000, 8, "bfloat16"),
        (12_000, 128, "float32"),
        (12_000, 132, "float16"),
        (5_000, 257, "float32"),
        (1_500, 1028, "float32"),
    ],
)
def test_runs_that_span_many_blocks(backend, count, width, dtype, spread):
    rng, rows = seeded(count, width), max(60_000 // width, 8)
    indices = {
        "one_row": np.full(count, 5),
        "skewed": skewed_rows(rng, rows, count),
        "even": rng.integers(0, rows, count),
    }[spread]
    batch = make_batch(rng, "csr-sum", rng.multinomial(count, [1 / 200] * 200), indices)
    table = make_table(rng, rows, width)
    more = ["rowwise_decay", "rowwise_adam", "ftrl"] if spread == "skewed" else []
    check_table_steps(backend, ["sgd", "rowwise", "adam", *more], table, batch, dtype)


@pytest.mark.parametrize("width", [8, 132])
@pytest.mark.parametrize("variant", ["fixed-max", "coo-mean-weighted", "fixed-concat-weighted"])
def test_hot_rows_in_the_other_modes(backend, variant, width):
    rng = seeded(variant)
    batch = random_batch(rng, variant, 40, bags=800)
    check_table_steps(backend, [*ROW_RULES, "adam"], make_table(rng, 44, width, variant), batch)


@pytest.mark.parametrize("is_stochastic", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 2, 8, 50, 128, 132, 257])
def test_float32_gradients_for_16_bit_tables(backend, width, dtype, is_stochastic):
    rng = seeded(width)
    table, batch = make_table(rng, 40, width), random_batch(rng, "csr-sum", 36)
    options = {"grad_dtype": "float32", "stochastic_rounding": is_stochastic}
    check_table_steps(backend, ["sgd", *ROW_RULES, "adam"], table, batch, dtype, **options)


def test_a_float32_gradient_is_not_narrowed_first(backend):
    table = backend.put(counting_table(), "float16")
    t = cuembed.transpose(backend.put([[2]]), num_rows=6, mode="sum")
    cuembed.optim.SGD(table, 2.0**-20).step(backend.put([[2**20] * 4], "float32"), t)
    assert_rows(backend, table, [1, 2, 2, 4, 5, 6])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("start", "gap"), [(0, 3), (0, 8), (1, 7), (2, 6)])
@pytest.mark.parametrize("width", [8, 128])
def test_row_strides_and_misaligned_starts(backend, width, start, gap, dtype):
    rng = seeded(width)
    table, batch = make_table(rng, 40, width), random_batch(rng, "csr-sum", 36)
    place = padded_rows(backend, start, gap)
    check_table_steps(backend, ["sgd", *ROW_RULES, "adam"], table, batch, dtype, place=place)


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no_bags", "empty_bags"])
def test_an_empty_batch_counts_a_step_and_changes_nothing_else(backend, lengths):
    batch = make_batch(seeded(0), "csr-sum", lengths, [])
    check_table_steps(backend, RULES, counting_table(), batch)


def test_every_framework_that_can_write(mutable):
    rng = seeded(0)
    check_table_steps(mutable, RULES, make_table(rng, 40, 6), random_batch(rng, "csr-mean", 36))


@pytest.mark.parametrize("rule", ["adagrad", "rowwise", "adam", "rowwise_adam"])
def test_a_gradient_of_zero_makes_no_nan_without_eps(backend, rule):
    table = backend.put(counting_table())
    options = {"decoupled_decay": 0} if rule.endswith("adam") else {}
    t = cuembed.transpose(backend.put([[1, 4]]), num_rows=6, mode="sum")
    make_optimizer(rule, table, eps=0, **options).step(backend.put([[0] * 4], "float32"), t)
    assert_matches(backend.get(table), counting_table())


def step_on_row_0(target, opt, gradient):
    t = cuembed.transpose(target.put([[0]]), num_rows=1, mode="sum")
    opt.step(target.put([gradient], "float32"), t)


def test_ftrl_by_hand(backend):
    table = backend.put([[1, 1, 0, 7]], "float32")
    opt = cuembed.optim.Ftrl(table, 0.5, l1=1, l2=1, beta=2, initial_accumulator_value=9)
    step_on_row_0(backend, opt, [4, -4, 4, 0])
    # The root grows from 3 to 5, so z = g - 4 w, and the divisor is (5 + 2) / 0.5 + 2 = 16.
    assert_matches(backend.get(opt.state_dict()["table.linear"]), np.array([[0, -8, 4, 0]]), 1e-5)
    assert_matches(backend.get(table), np.array([[0, 7 / 16, -3 / 16, 0]]), 1e-6)
    assert backend.get(table)[0, [0, 3]].tolist() == [0, 0]


def test_ftrl_makes_no_nan_from_an_empty_accumulator(backend):
    table = backend.put([[3, 3]], "float32")
    step_on_row_0(backend, cuembed.optim.Ftrl(table, 0.5, initial_accumulator_value=0), [0, 2])
    assert_matches(backend.get(table), np.array([[3, 2.5]]), 1e-5)


def test_ftrl_only_counts_a_step_at_a_rate_of_zero(backend):
    training = Training(backend, "ftrl", backend.put([[1, 2, 3]], "bfloat16"))
    training.opt.lr = 0
    before = training.read()
    step_on_row_0(backend, training.opt, [4, -4, 0])
    training.assert_holds(before | {"step": 1})


@pytest.mark.parametrize("rule", ["rowwise", "adam", "rowwise_adam"])
@pytest.mark.parametrize("width", [8, 132])
def test_the_same_bits_on_every_run_and_thread_count(backend, set_threads, width, rule):
    rng = seeded(width)
    bags = random_batch(rng, "csr-mean-weighted", 300, bags=5_000).on(backend)
    table, gradient = rng.normal(size=(300, width)), rng.normal(size=(5_000, width))

    def train(threads):
        set_threads(threads)
        training = Training(backend, rule, backend.put(table, "bfloat16"))
        training.opt.step(backend.put(gradient, "float32"), cuembed.transpose(**bags, num_rows=300))
        return training

    train(1).assert_holds(train(3).read())
