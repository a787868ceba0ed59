"""Bad indices, offsets and bag ids are named, and the device works on afterwards."""

import numpy as np
import pytest
from support.ops.batches import VARIANTS, counting_table, make_batch, seeded
from support.ops.checks import assert_rows, reported

import cuembed

OPERATIONS = ["forward", "forward_with_transpose", "transpose", "weights_grad"]


def expect_fault(target, operation, bags, leading_shape, error, message):
    table = target.put(counting_table())
    gradient = target.put(np.ones((*leading_shape, 4)), "float32")
    with reported(error, f"^{operation.removesuffix('_with_transpose')}: {message}"):
        if operation == "transpose":
            cuembed.transpose(**bags, num_rows=6)
        elif operation == "weights_grad":
            cuembed.weights_grad(gradient, table, **bags)
        else:
            cuembed.forward(table, **bags, return_transpose=operation != "forward")
    assert_rows(target, cuembed.forward(table, [[1]], mode="sum"), [2])


def test_two_bad_indices_then_a_good_one(framework):
    for index in (6, -2):
        bags = {"indices": framework.put([[1, index]]), "mode": "sum"}
        expect_fault(framework, "forward", bags, (1,), IndexError, f"index {index} at position 1 ")


CALLS = [(o, v) for o in OPERATIONS for v in VARIANTS if "max" not in v or "forward" in o]


@pytest.mark.parametrize(("position", "index"), [(0, -1), (12_345, 2**32 + 1), (29_999, 6)])
@pytest.mark.parametrize(("operation", "variant"), CALLS)
def test_one_bad_index_among_many(backend, operation, variant, position, index):
    rng = seeded(variant)
    indices = rng.integers(0, 6, 30_000)
    indices[position] = index
    batch = make_batch(rng, variant, np.full(3_000, 10), indices)
    message = f"index {index} at position {position} .* 6 rows"
    expect_fault(backend, operation, batch.on(backend), batch.leading_shape, IndexError, message)


BAD_OFFSETS = {
    "short": ([0, 1, 2], "offset 2 at position 2 .* closing entry"),
    "only_one": ([0], "offset 0 at position 0 .* closing entry"),
    "late_start": ([1, 2, 3], "offset 1 at position 0 is not 0"),
    "wild": ([0, 40, 1, 3], "offset 40 at position 1"),
    "falling": ([0, 2, 1, 3], "offset 1 at position 2"),
    "negative": ([0, -1, 3], "offset -1 at position 1"),
    "past_the_end": ([0, 2, 4], "offset 4 at position 2"),
    "beyond_32_bits": ([0, 2**32 + 1, 3], "offset 4294967297 at position 1"),
}


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_bad_offsets(backend, kind, operation, mode):
    offsets, message = BAD_OFFSETS[kind]
    bags = {"indices": backend.put([0, 1, 2]), "offsets": backend.put(offsets), "mode": mode}
    expect_fault(backend, operation, bags, (len(offsets) - 1,), ValueError, message)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_offsets_are_checked_without_any_index(backend, operation):
    bags = {"indices": backend.put([], "int32"), "offsets": [0, 1], "mode": "sum"}
    expect_fault(backend, operation, bags, (1,), ValueError, "offset 1 at position 1")


@pytest.mark.parametrize("kind", ["wild", "falling", "past_the_end"])
def test_partial_excuses_no_other_offsets(backend, kind):
    offsets, message = BAD_OFFSETS[kind]
    bags = {"indices": [0, 1, 2], "offsets": offsets, "mode": "sum", "partial": True}
    expect_fault(backend, "forward", bags, (len(offsets) - 1,), ValueError, message)


@pytest.mark.parametrize("position", [32, 128, 512, 4_096, 49_999])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_pair_of_offsets_is_checked(backend, operation, position):
    offsets = np.arange(0, 100_001, 2)
    offsets[position] -= 3
    bags = {"indices": backend.put(np.ones(100_000, np.int32)), "offsets": backend.put(offsets)}
    message = f"offset {offsets[position]} at position {position} is below"
    expect_fault(backend, operation, {**bags, "mode": "sum"}, (50_000,), ValueError, message)


@pytest.mark.parametrize("spread", [20_000, 2**62])
@pytest.mark.parametrize(("operation", "variant"), [c for c in CALLS if "csr" in c[1]])
def test_offsets_of_pure_noise(backend, operation, variant, spread):
    rng = seeded(variant)
    batch = make_batch(rng, variant, np.full(5_000, 4), rng.integers(0, 6, 20_000))
    batch.offsets = rng.integers(-spread // 10, spread, 5_001)
    expect_fault(backend, operation, batch.on(backend), (5_000,), ValueError, "offset ")


@pytest.mark.parametrize("bag_id", [-1, 500, 2**32 + 1])
@pytest.mark.parametrize(("operation", "variant"), [c for c in CALLS if "coo" in c[1]])
def test_a_bad_bag_id(backend, operation, variant, bag_id):
    rng = seeded(variant)
    batch = make_batch(rng, variant, np.full(500, 10), rng.integers(0, 6, 5_000))
    batch.bag_ids = batch.bag_ids.astype(np.int64)
    batch.bag_ids[4_321] = bag_id
    message = f"bag id {bag_id} at position 4321"
    expect_fault(backend, operation, batch.on(backend), (500,), ValueError, message)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_bag_ids_are_checked_without_any_bag(backend, operation):
    bags = {"indices": backend.put([1]), "bag_ids": [0], "batch_size": 0, "mode": "sum"}
    expect_fault(backend, operation, bags, (0,), ValueError, "bag id 0 at position 0")
