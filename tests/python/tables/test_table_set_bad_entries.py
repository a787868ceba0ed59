"""A set checks each index against its own feature's table, and names the feature."""

import numpy as np
import pytest
from support.ops.batches import LAYOUTS, seeded
from support.ops.checks import assert_matches, reported
from support.tables.sets import SetReference, check_set, make_model, make_set_batch, set_bags
from support.targets import drain_errors

import cuembed

OPERATIONS = ["forward", "forward_with_transpose", "transpose"]
SAMPLES, HOTNESS = 200, 5


def prepare(layout, modes="sum+mean"):
    rng = seeded(layout, modes)
    model = make_model(rng, [(6, 4), (50, 4), (9, 4)], modes, features=[0, 1, 0, 2])
    return model, make_set_batch(rng, model, layout, np.full((4, SAMPLES), HOTNESS))


def expect_fault(target, operation, model, batch, error, message):
    tables, bags = model.on(target), set_bags(target, model, batch)
    with reported(error, f"^{operation.removesuffix('_with_transpose')}: {message}"):
        if operation == "transpose":
            tables.transpose(**bags)
        else:
            tables.forward(**bags, return_transpose=operation != "forward")


@pytest.mark.parametrize(("feature", "index"), [(0, 6), (1, -1), (2, 6), (3, 2**32 + 1)])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("layout", "modes"), [*((layout, "sum+mean") for layout in LAYOUTS), ("csr", "concat")]
)
def test_a_bad_index(backend, layout, modes, operation, feature, index):
    model, batch = prepare(layout, modes)
    position = feature * SAMPLES * HOTNESS + 777
    if layout == "coo":
        position = np.flatnonzero(batch.bag_ids // SAMPLES == feature)[777]
    batch.indices = batch.indices.astype(np.int64)
    batch.indices.flat[position] = index
    rows = len(model.tables[model.features[feature]])
    message = f"index {index} at position {position}, of feature {feature}, .* {rows} rows"
    expect_fault(backend, operation, model, batch, IndexError, message)


@pytest.mark.parametrize("modes", ["sum+mean", "concat"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("position", "offset"), [(0, 1), (SAMPLES, 3), (SAMPLES + 1, 3), (450, 10**6), (800, 3_999)]
)
def test_bad_offsets(backend, position, offset, operation, modes):
    model, batch = prepare("csr", modes)
    batch.indices[:] = 1
    batch.offsets[position] = offset
    expect_fault(backend, operation, model, batch, ValueError, "offset ")


@pytest.mark.parametrize("modes", ["sum+mean+max", "concat"])
@pytest.mark.parametrize("spread", [4_000, 2**62])
def test_offsets_of_pure_noise(backend, spread, modes):
    model, batch = prepare("csr", modes)
    batch.indices[:] = 1
    batch.offsets = seeded(spread).integers(-spread // 10, spread, 4 * SAMPLES + 1)
    expect_fault(backend, "forward_with_transpose", model, batch, ValueError, "offset ")
    check_set(backend, *prepare("csr", modes))


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "concat"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_bad_offsets_stop_the_update_even_with_no_indices(torch_gpu, mode, count):
    table = torch_gpu.put(np.ones((6, 4), np.float32))
    tables = cuembed.TableSet([table], mode=mode)
    optimizer = cuembed.optim.Adam(tables, 1)
    indices, offsets = torch_gpu.put(np.arange(count)), torch_gpu.put([0, 9, count])
    out, t = tables.forward(indices, offsets, return_transpose=True)
    assert len(drain_errors()) == 1
    gradient = torch_gpu.xp.ones_like(out)
    optimizer.step(gradient, t)
    optimizer.apply(tables.backward(gradient, t, compressed=True))
    assert int(optimizer.state_dict()["step"]) == 0
    assert (table == 1).all()


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("bag_id", [-1, 4 * SAMPLES])
def test_a_bad_bag_id(backend, bag_id, operation):
    model, batch = prepare("coo")
    batch.bag_ids[321] = bag_id
    expect_fault(backend, operation, model, batch, ValueError, f"bag id {bag_id} at position 321")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bad_index_is_absent_and_no_row_of_the_next_table(torch_gpu, layout):
    model, batch = prepare(layout, "sum+max")
    batch.indices[batch.indices == 6] = 7
    features = np.arange(batch.indices.size) // (SAMPLES * HOTNESS)
    if layout == "coo":
        features = batch.bag_ids // SAMPLES
    batch.indices.flat[np.flatnonzero(features == 0)[::3]] = 6
    tables = model.on(torch_gpu)
    out, t = tables.forward(**set_bags(torch_gpu, model, batch), return_transpose=True)
    assert len(drain_errors()) == 1
    batch.padding_idx = 6
    reference = SetReference(model, batch)
    assert_matches(torch_gpu.get(out), reference.forward().values)
    grads = tables.backward(torch_gpu.xp.ones_like(out), t)
    expected = reference.compressed_backward(np.ones(reference.shape))
    for grad, (rows, exact) in zip(grads, expected, strict=True):
        assert_matches(torch_gpu.get(grad)[rows], exact.values)
