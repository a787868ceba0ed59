"""A set's forward and backward equal those of its tables one by one."""

import numpy as np
import pytest
from support.ops.batches import LAYOUTS, counting_table, seeded
from support.ops.checks import assert_matches, assert_rows
from support.optim.updates import padded_rows
from support.tables.sets import WIDTHS, check_set, make_model, make_set_batch, random_set_batch
from support.targets import FLOATS, type_name

import cuembed

SHAPES = [(31, 8), (5, 4), (200, 12), (1, 16)]
WEIGHTED_MODES = ["sum", "mean", "sum+mean"]


def test_a_known_answer(framework):
    arrays = [framework.put(counting_table(2)), framework.put(10 * counting_table(1, rows=3))]
    tables = cuembed.TableSet(arrays, mode=["sum", "mean", "max"], features=[0, 1, 1])
    indices, offsets = framework.put([1, 4, 0, 2, 1, 0, 2]), framework.put([0, 2, 2, 4, 5, 5, 7])
    out, t = tables.forward(indices, offsets, return_transpose=True)
    assert_matches(framework.get(out), [[7, 7, 20, 0], [0, 0, 20, 30]])
    first, second = tables.backward(framework.put(np.ones((2, 4)), "float32"), t)
    assert_rows(framework, first, [0, 1, 0, 0, 1, 0], width=2)
    assert_rows(framework, second, [0.5, 1, 1.5], width=1)


@pytest.mark.parametrize("padding_idx", [None, -1, 0])
@pytest.mark.parametrize(
    ("modes", "weighted"),
    [
        *((modes, False) for modes in [*WEIGHTED_MODES, "max", "max+sum+mean"]),
        *((modes, True) for modes in WEIGHTED_MODES),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_modes_over_shared_and_unused_tables(backend, layout, modes, weighted, padding_idx):
    rng = seeded(layout, modes)
    model = make_model(rng, SHAPES, modes, features=[2, 0, 2, 3, 2, 0])
    batch = random_set_batch(rng, model, layout, weighted=weighted, padding_idx=padding_idx)
    check_set(backend, model, batch)


@pytest.mark.parametrize(
    ("layout", "modes"),
    [*((layout, "max+sum+mean") for layout in LAYOUTS), ("fixed", "concat"), ("csr", "concat")],
)
def test_each_table_has_its_own_padding(backend, layout, modes):
    rng = seeded(layout, modes)
    model = make_model(rng, [(3, 8), (2, 8), (4, 8), (1, 8)], modes, features=[2, 0, 2, 3, 1, 0])
    model.padding = [2, None, 1, 0]
    check_set(backend, model, random_set_batch(rng, model, layout))


def test_a_padding_outside_one_table_is_a_bad_index_of_another(backend):
    arrays = {name: backend.put(counting_table(1)) for name in "ab"}
    tables = cuembed.TableSet(arrays, mode="mean", padding_idx={"a": -1})
    assert backend.get(tables.forward(backend.put([[-1, 3], [0, 2]]))).tolist() == [[4, 2]]
    with pytest.raises(IndexError, match="index -1 at position 2, of feature 1"):
        tables.forward(backend.put([[0, 3], [-1, 2]]))
        cuembed.synchronize()
    for call in (tables.forward, tables.transpose):
        with pytest.raises(ValueError, match="own padding_idx, so the call takes none"):
            call(backend.put([[0], [1]]), padding_idx=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (0, "expected a list or a dict"),
        ([0], "1 entries"),
        ({"c": 0}, "'c', which is not a table"),
        ([0, 1.5], "1.5 for table 'b'"),
        ([2**63, 0], "not an int64"),
    ],
)
def test_a_bad_padding_is_refused(given, message):
    arrays = {name: np.ones((2, 2), np.float32) for name in "ab"}
    with pytest.raises((TypeError, ValueError), match=message):
        cuembed.TableSet(arrays, mode="sum", padding_idx=given)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_one_width(backend, width, dtype):
    rng = seeded(width)
    model = make_model(rng, [(11, width), (4, width)], "sum+max+mean", features=[1, 0, 1])
    layout = "fixed" if dtype in FLOATS[::3] else "csr"
    check_set(backend, model, random_set_batch(rng, model, layout, samples=5, hotness=2), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["fixed", "csr"])
@pytest.mark.parametrize(
    "widths", [WIDTHS, [8, 1032, 16, 128], [132, 4, 1028], [2, 50, 6]], ids=str
)
def test_mixed_widths(backend, widths, layout, dtype):
    rng = seeded(widths)
    model = make_model(rng, [(7 + i, width) for i, width in enumerate(widths)], "sum+mean+max")
    check_set(backend, model, random_set_batch(rng, model, layout, samples=5, hotness=3), dtype)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, "float64"), (8, "bfloat16"), (132, "float32")])
@pytest.mark.parametrize("layout", ["fixed", "csr"])
def test_concat(backend, layout, width, dtype, weighted):
    rng = seeded(layout, width)
    model = make_model(rng, [(31, width), (9, width), (4, width)], "concat", features=[1, 0, 1])
    batch = random_set_batch(rng, model, layout, 50, weighted=weighted, padding_idx=-1)
    check_set(backend, model, batch, dtype)


@pytest.mark.parametrize("modes", ["sum+mean", "max", "concat"])
def test_partial_offsets_leave_the_ends_unread(backend, modes):
    rng = seeded(modes)
    model = make_model(rng, [(31, 8), (9, 8)], modes)
    batch = random_set_batch(rng, model, "csr")
    batch.indices = np.pad(batch.indices, (70, 3_000), constant_values=10**6)
    batch.offsets, batch.partial = batch.offsets + 70, True
    check_set(backend, model, batch)


@pytest.mark.parametrize("used", [[], [0], [2], [4], [1, 3]], ids=str)
@pytest.mark.parametrize(
    ("layout", "modes"), [("csr", "mean+max+sum"), ("coo", "sum"), ("csr", "concat")]
)
def test_features_without_any_index(backend, layout, modes, used):
    rng = seeded(used)
    model = make_model(rng, [(9, 4)] * 5, modes)
    lengths = np.zeros((5, 300), int)
    lengths[used] = 2
    check_set(backend, model, make_set_batch(rng, model, layout, lengths))


@pytest.mark.parametrize("samples", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_smallest_batches(backend, layout, samples):
    rng = seeded(layout)
    model = make_model(rng, SHAPES, "sum+mean+max")
    check_set(backend, model, make_set_batch(rng, model, layout, np.full((4, samples), 1)))


@pytest.mark.parametrize("giant", [0, 2, 3])
@pytest.mark.parametrize(
    ("layout", "modes", "samples", "hotness", "width"),
    [
        ("csr", "sum", 2_000, 100, 4),
        ("csr", "max+mean", 2, 20_000, 3),
        ("coo", "sum+max", 60, 100, 132),
        ("csr", "concat", 300, 100, 8),
    ],
)
def test_a_giant_feature_beside_tiny_ones(backend, layout, modes, samples, hotness, width, giant):
    rng = seeded(modes, giant)
    model = make_model(rng, [(700, width), (3, width), (90, width), (2_000, width)], modes)
    lengths = rng.integers(0, 2, (4, samples))
    lengths[giant] = hotness
    check_set(backend, model, make_set_batch(rng, model, layout, lengths))


@pytest.mark.parametrize("hotness", [1, 33])
def test_a_large_batch_of_fixed_hotness(backend, hotness):
    rng = seeded(hotness)
    model = make_model(rng, SHAPES, "sum+max")
    check_set(backend, model, random_set_batch(rng, model, "fixed", 20_000 // hotness, hotness))


@pytest.mark.parametrize(("layout", "count"), [("fixed", 130), ("coo", 257), ("csr", 420)])
def test_hundreds_of_tables(backend, layout, count):
    rng = seeded(count)
    shapes = list(zip(rng.integers(1, 30, count), rng.choice([4, 8, 20, 36], count), strict=True))
    model = make_model(rng, shapes, "sum+mean", features=rng.integers(0, count, count).tolist())
    check_set(backend, model, random_set_batch(rng, model, layout, samples=6, hotness=2))


def test_over_a_thousand_features_of_two_tables(backend):
    rng = seeded(0)
    model = make_model(rng, SHAPES[:2], "sum", features=rng.integers(0, 2, 1_100).tolist())
    check_set(backend, model, random_set_batch(rng, model, "csr", samples=3, hotness=2))


@pytest.mark.parametrize(("start", "gap"), [(0, 3), (0, 4), (1, 3)])
def test_row_strides_and_misaligned_starts(backend, start, gap):
    rng = seeded(start, gap)
    model = make_model(rng, SHAPES, "sum+max")
    batch = random_set_batch(rng, model, "csr")
    check_set(backend, model, batch, place=padded_rows(backend, start, gap))


def test_named_tables_are_views(mutable):
    arrays = {"user": mutable.put(counting_table(2)), "ad": mutable.put(counting_table(2))}
    tables = cuembed.TableSet(arrays, mode="sum")
    assert list(tables.tables) == ["user", "ad"]
    arrays["ad"] *= 10
    assert_matches(mutable.get(tables.forward([1, 4], [0, 1, 2])), [[2, 2, 50, 50]])


def test_named_tables_have_named_features_and_gradients(backend):
    arrays = {"user": backend.put(counting_table(1)), "ad": backend.put(counting_table(1, rows=2))}
    tables = cuembed.TableSet(arrays, mode="sum", features=["ad", "user"])
    out, t = tables.forward([[1], [4]], return_transpose=True)
    grads = tables.backward(out, t, compressed=True, capacity={"ad": 1, "user": 2})
    rows = {name: backend.get(grad.rows).tolist() for name, grad in grads.items()}
    assert rows == {"user": [4, -1], "ad": [1]}
    cuembed.optim.SGD(tables, 1.0).apply(dict(reversed(grads.items())))
    assert_rows(backend, arrays["user"], [1, 2, 3, 4, 0, 6], width=1)
    assert_rows(backend, arrays["ad"], [1, 0], width=1)


def test_fixed_bags_of_features_by_batch_by_hotness(backend):
    tables = cuembed.TableSet([backend.put(counting_table(1))], mode="sum", features=[0, 0])
    out = tables.forward(backend.put([[[0], [1], [2]], [[3], [4], [5]]]), batch_size=3)
    assert_matches(backend.get(out), [[1, 4], [2, 5], [3, 6]])


def test_out_and_its_types(backend):
    tables = cuembed.TableSet([backend.put([[2048], [1]], "float16")] * 2, mode="sum")
    indices, out = backend.put([[0, 1], [1, 1]]), backend.nans((1, 2), "float64")
    assert tables.forward(indices, out=out) is out
    wide = tables.forward(indices, out_dtype="float32")
    assert backend.get(out).tolist() == backend.get(wide).tolist() == [[2049, 2]]
    grads = tables.backward(wide, tables.transpose(indices), out_dtype="bfloat16")
    assert [type_name(array) for array in (wide, *grads)] == ["float32", "bfloat16", "bfloat16"]
    assert [backend.get(grad).tolist() for grad in grads] == [[[2048], [2048]], [[0], [4]]]
