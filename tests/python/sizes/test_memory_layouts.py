"""Tables and outputs are used where they lie, or refused."""

import numpy as np
import pytest
from support.ops.batches import counting_table, make_table, random_batch, seeded, small_integers
from support.ops.checks import assert_matches, assert_rows, check_step
from support.ops.reference import Reference
from support.targets import FLOATS, load

import cuembed

# The elements before the first row, and between rows.
PLACES = {"shifted": (1, 0), "pair_shifted": (2, 0), "odd_stride": (0, 3), "even_stride": (0, 8)}
VARIANTS = ["fixed-sum", "csr-mean-weighted", "coo-max", "fixed-concat"]


def embed(target, values, dtype, place):
    """A flat array of 99s, and a view of it that holds `values`."""
    shift, gap = PLACES[place]
    *leading, width = values.shape
    wide = np.concatenate([values, np.full((*leading, gap), 99)], axis=-1)
    flat = target.put(np.concatenate([np.full(shift, 99), wide.ravel(), np.full(16, 99)]), dtype)
    return flat, flat[shift : shift + wide.size].reshape(wide.shape)[..., :width]


@pytest.mark.parametrize("width", [8, 136])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("place", PLACES)
def test_misaligned_and_strided_inputs(backend, place, variant, dtype, width):
    rng = seeded(variant, width)
    table, batch = make_table(rng, 40, width, variant), random_batch(rng, variant, 40)
    check_step(
        backend, table, batch, dtype, place=lambda rows, _: embed(backend, rows, dtype, place)[1]
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-sum-weighted", "coo-max", "fixed-concat"])
@pytest.mark.parametrize("place", PLACES)
def test_misaligned_and_strided_outputs_keep_their_surroundings(mutable, place, variant, dtype):
    rng = seeded(variant)
    table, batch = make_table(rng, 40, 16), random_batch(rng, variant, 40)
    gradient = small_integers(rng, (*batch.leading_shape, 16), 2)
    reference = Reference(batch, table)

    def check(write, expected):
        flat, out = embed(mutable, np.full(expected.shape, np.nan), dtype, place)
        result = write(out)
        assert_matches(mutable.get(flat), mutable.get(embed(mutable, expected, dtype, place)[0]))
        return result

    our_table, bags = mutable.put(table, dtype), batch.on(mutable)
    _, t = check(
        lambda out: cuembed.forward(our_table, **bags, out=out, return_transpose=True),
        reference.forward().values,
    )
    check(
        lambda out: cuembed.backward(mutable.put(gradient, dtype), t, out=out),
        reference.backward(gradient, 40).values,
    )


def test_a_table_as_the_first_columns_of_a_wider_array(mutable):
    wide = np.full((6, 7), 99, np.float32)
    wide[:, :4] = counting_table()
    assert_rows(mutable, cuembed.forward(mutable.put(wide)[:, :4], [[1, 4]], mode="sum"), [7])


def test_a_table_and_its_output_as_columns_of_one_array(mutable):
    both = mutable.put(counting_table(8))
    cuembed.forward(both[:, :4], [5, 4, 3, 2, 1, 0], mode="concat", out=both[:, 4:])
    assert mutable.get(both)[:, [0, 7]].tolist() == [[r + 1, 6 - r] for r in range(6)]


def test_rows_in_reverse():
    out = np.full((2, 4), np.nan, np.float32)
    cuembed.forward(counting_table()[::-1], [[0, 1], [5, 5]], mode="sum", out=out[::-1])
    assert_rows(load("numpy"), out, [2, 11])


@pytest.mark.parametrize(
    "view", [lambda a: a.T, lambda a: a[:, ::2]], ids=["column_major", "column_step"]
)
def test_other_layouts_are_refused_by_name(mutable, view):
    odd = view(mutable.put(np.ones((8, 8)), "float32"))
    with pytest.raises(ValueError, match=r"table has shape .* strides .* never copied"):
        cuembed.forward(odd, [[1]], mode="sum")
    table = mutable.put(np.ones(tuple(odd.shape)), "float32")
    with pytest.raises(ValueError, match=r"out has shape .* strides .* never copied"):
        cuembed.forward(table, list(range(8)), mode="concat", out=odd)


def test_an_output_that_overlaps_is_refused(mutable):
    table = mutable.put(counting_table())
    with pytest.raises(ValueError, match="out overlaps table"):
        cuembed.forward(table, [[1]], mode="sum", out=table[2:3])
    t = cuembed.transpose(mutable.put([[1]]), num_rows=6, mode="sum")
    with pytest.raises(ValueError, match="out overlaps grad_output"):
        cuembed.backward(table[:1], t, out=table)
    broadcast = mutable.xp.broadcast_to(mutable.nans((1, 4)), (2, 4))
    with pytest.raises(ValueError, match=r"out (overlap|is read-only)"):
        cuembed.forward(table, [[1], [2]], mode="sum", out=broadcast)


def test_read_only_arrays():
    arrays = [counting_table(), np.array([1, 4]), np.array([0, 2]), np.ones(2), np.ones((1, 4))]
    for array in arrays:
        array.flags.writeable = False
    table, indices, offsets, weights, frozen = arrays
    out, t = cuembed.forward(
        table, indices, offsets, mode="sum", weights=weights, return_transpose=True
    )
    assert_rows(load("numpy"), out, [7])
    assert_rows(load("numpy"), cuembed.backward(frozen, t), [0, 1, 0, 0, 1, 0])
    with pytest.raises(ValueError, match="out is read-only"):
        cuembed.forward(table, indices, offsets, mode="sum", out=frozen)


def test_a_read_only_bfloat16_output():
    out = load("numpy").nans((1, 4), "bfloat16")
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        cuembed.forward(counting_table(), [[1]], mode="sum", out=out)


def test_a_memory_mapped_table(tmp_path):
    np.save(tmp_path / "table.npy", counting_table())
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert_rows(load("numpy"), cuembed.forward(table, [[1, 4]], mode="sum"), [7])


def test_a_table_that_would_need_a_copy():
    with pytest.raises(ValueError, match="forward: table"):
        cuembed.forward(counting_table().astype(">f4"), [[1]], mode="sum")
