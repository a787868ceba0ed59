"""Forward, sets, GEMV and checkpoints on quantized tables."""

from functools import partial

import numpy as np
import pytest
import safetensors.numpy
from support.ops.batches import VARIANTS, random_batch, seeded, small_integers
from support.ops.checks import assert_matches, assert_rounded, dirty_memory, reported
from support.ops.layouts import put_with_gaps
from support.ops.reference import Reference
from support.tables.packing import FORMATS, random_packed, random_table, unpack
from support.tables.sets import Model, SetReference, random_set_batch, set_bags
from support.targets import FLOATS, load, type_name

import cuembed
from cuembed import QuantizedTable

# Each load width, rows that share a warp, and several slices with a short last one.
WIDTHS = [1, 2, 7, 8, 13, 50, 64, 136, 256, 257, 1032]
each_format = pytest.mark.parametrize("format", FORMATS)


def check_forward(target, small, values, batch, dtype=None):
    with dirty_memory(small.data):
        out = cuembed.forward(small, **batch.on(target), out_dtype=dtype)
    expected = Reference(batch, values).forward()._replace(terms=0)
    # A mean's quotient is a float32 even where the result is wider.
    if dtype == "float64":
        expected.values[...] = expected.values.astype(np.float32)
    assert_rounded(target, out, expected, dtype or "float32", sums_are_exact=batch.mode != "mean")


@each_format
def test_each_framework(framework, format):
    rng = seeded(format)
    small, values = random_table(framework, rng, format, 20, 16)
    check_forward(framework, small, values, random_batch(rng, "csr-sum", 20))


@each_format
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_bag(backend, format, variant):
    for i, width in enumerate(WIDTHS):
        rng = seeded(variant, width)
        small, values = random_table(backend, rng, format, 90, width)
        batch = random_batch(rng, variant, 90, padding_idx=[None, 3, -1][i % 3])
        check_forward(backend, small, values, batch, [None, *FLOATS][i % 5])


@each_format
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted", "csr-max"])
def test_large_batches(backend, format, variant):
    for width, bags, hotness in [(256, 2500, 12), (8, 30_000, 1), (24, 3, 4000), (10, 4000, 9)]:
        rng = seeded(variant, width)
        small, values = random_table(backend, rng, format, 3000, width)
        batch = random_batch(rng, variant, 3000, bags, hotness)
        check_forward(backend, small, values, batch, "float16" if width == 256 else None)


@each_format
def test_packed_rows_at_any_alignment(backend, format):
    def place(shift, gap, packed, dtype):
        return put_with_gaps(backend, packed, dtype, gap, shift)[0]

    for shift, gap in [(1, 0), (0, 1), (2, 6), (4, 4), (0, 4), (8, 16)]:
        rng = seeded(shift, gap)
        small, values = random_table(backend, rng, format, 40, 32, partial(place, shift, gap))
        for variant in ("fixed-sum", "csr-max"):
            check_forward(backend, small, values, random_batch(rng, variant, 40))
        vector = small_integers(rng, (32,))
        assert_matches(backend.get(cuembed.gemv(small, vector.tolist())), values @ vector)


@each_format
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted", "coo-max", "fixed-concat"])
def test_forward_equals_that_of_the_dequantized_table(backend, format, variant):
    for width in (24, 11):
        rng = seeded(width)
        small = cuembed.quantize(backend.put(rng.normal(size=(300, width)), "float32"), format)
        batch = random_batch(rng, variant, 300)
        expected = Reference(batch, backend.get(small.dequantize())).forward()
        out = cuembed.forward(small, **batch.on(backend))
        assert_rounded(backend, out, expected, "float32", sums_are_exact=False)


@each_format
def test_a_row_of_nan_reaches_only_its_bags(backend, format):
    packed = random_packed(seeded(), format, 3, 8)
    packed[0] = 255
    small, values = QuantizedTable(backend.put(packed), format), unpack(packed, format, 8)
    out = cuembed.forward(small, [[1, -1], [0, 2], [-1, -1]], mode="sum", padding_idx=-1)
    assert_matches(backend.get(out), [values[1], [np.nan] * 8, [0] * 8])


@each_format
def test_bad_entries_are_reported(backend, format):
    small, _ = random_table(backend, seeded(), format, 6, 8)
    with reported(IndexError, "index 6 at position 3 .* table of 6 rows"):
        cuembed.forward(small, [[0, 1], [2, 6]], mode="sum")
    with reported(ValueError, "offset 1 at position 2 is below"):
        cuembed.forward(small, [0, 1, 2], [0, 2, 1, 3], mode="mean")
    with reported(IndexError, "index -1 at position 1, of feature 1"):
        cuembed.TableSet([small, small], mode="sum").forward([0, -1], [0, 1, 2])


@pytest.mark.parametrize(("format", "name"), [("int8", "byte"), ("int4", "4bit")])
@pytest.mark.parametrize("width", [2, 8, 50, 128])
def test_pytorch_and_we_read_each_others_rows(pytorch, format, name, width):
    torch = pytorch.xp
    prepack, unpack_rows, pool = (
        getattr(torch.ops.quantized, f"embedding_bag_{name}_{operation}")
        for operation in ("prepack", "unpack", "rowwise_offsets")
    )
    table, indices, weights = torch.randn(99, width), torch.randint(99, (200,)), torch.rand(200)
    offsets = torch.tensor([0, 0, 1, 30, 200])
    ours = cuembed.quantize(table.to(pytorch.device), format).data.cpu()
    for packed in (prepack(table), ours):
        small = QuantizedTable(packed.to(pytorch.device), format)
        torch.testing.assert_close(small.dequantize().cpu(), unpack_rows(packed))
        theirs = pool(
            packed, indices, offsets, per_sample_weights=weights, include_last_offset=True
        )
        bags = indices.tolist(), offsets.tolist()
        out = cuembed.forward(small, *bags, mode="sum", weights=weights.tolist())
        # PyTorch adds each row's bias on its own, so its sums pass through larger numbers.
        torch.testing.assert_close(out.cpu(), theirs, rtol=0, atol=170 * 4 * 2.0**-22)


@each_format
@pytest.mark.parametrize("layout", ["fixed", "csr", "coo"])
@pytest.mark.parametrize("widths", [[8, 256, 520, 32], [2, 50, 8], [1, 257, 16], [24] * 3])
def test_sets(backend, format, layout, widths):
    rng = seeded(layout, widths)
    smalls, tables = zip(*(random_table(backend, rng, format, 30, w) for w in widths), strict=True)
    features = [*range(len(widths)), 0]
    is_concat = len(set(widths)) == 1 and layout != "coo"
    modes = ["concat" if is_concat else ("sum", "mean", "max")[f % 3] for f in range(len(features))]
    model = Model(list(tables), features, modes)
    ours = cuembed.TableSet(smalls, mode=modes, features=features)
    for samples in (13, 300):
        batch = random_set_batch(rng, model, layout, samples, padding_idx=-1)
        with dirty_memory(smalls[0].data):
            out = ours.forward(**set_bags(backend, model, batch))
        expected = SetReference(model, batch).forward()
        assert_rounded(backend, out, expected, "float32", sums_are_exact=is_concat)


@each_format
def test_gemv(backend, format):
    shapes = [(1, 1), (7, 3), (33, 8), (70, 50), (5000, 128), (19, 264), (3, 9001), (2, 10_000)]
    for i, (rows, width) in enumerate(shapes):
        rng = seeded(rows, width)
        small, values = random_table(backend, rng, format, rows, width)
        vector = small_integers(rng, (width,), 1)
        for dtype in FLOATS:
            given = backend.put(np.pad(vector, (i % 2, 0)), dtype)[i % 2 :]
            with dirty_memory(small.data):
                out = cuembed.gemv(small, given)
            assert type_name(out) == "float32"
            assert_matches(backend.get(out), values @ vector)


def test_under_a_graph(gpu):
    small, values = random_table(gpu, seeded(), "int4", 9, 16)
    indices, table, stream = gpu.put([[1, 2]]), small.dequantize(), gpu.new_stream()

    def work():
        with pytest.raises(RuntimeError, match="quantize: it waits for the GPU"):
            cuembed.quantize(table, "int8")
        return cuembed.forward(small, indices, mode="sum")

    out, replay = gpu.capture(stream, work)
    indices[0, 1] = 7
    gpu.wait()
    replay()
    gpu.wait()
    assert_matches(gpu.get(out), [values[1] + values[7]])


def test_nothing_trains_a_quantized_table(backend):
    small, _ = random_table(backend, seeded(), "int8", 6, 4)
    tables, gradient = cuembed.TableSet([small], mode="sum"), backend.zeros((1, 4), "float32")
    t = cuembed.TableSet([small.dequantize()], mode="sum").transpose([[0]])
    for call in [
        lambda: cuembed.forward(small, [[0]], mode="sum", return_transpose=True),
        lambda: cuembed.weights_grad(gradient, small, [[0]], mode="sum"),
        lambda: cuembed.optim.SGD(small, 0.1),
        lambda: cuembed.optim.Adam(tables, 0.1),
        lambda: tables.forward([[0]], return_transpose=True),
        lambda: tables.transpose([[0]]),
        lambda: tables.backward(gradient, t),
    ]:
        with pytest.raises(TypeError, match=r"dequantize\(\)"):
            call()


def test_bad_arguments(backend):
    small, _ = random_table(backend, seeded(), "int8", 6, 4)
    tables = cuembed.TableSet([small], mode="sum")
    inside = small.data[5:].view(backend.xp.float16)[:, :4]
    for forward in (partial(cuembed.forward, small, mode="sum"), tables.forward):
        with pytest.raises(ValueError, match="a quantized table sums in float32"):
            forward([[0]], sum_dtype="float16")
        with pytest.raises(ValueError, match=r"out overlaps (a )?table"):
            forward([[0]], out=inside)
    with pytest.raises(ValueError, match=r"vector has shape \(12,\), expected \(4,\)"):
        cuembed.gemv(small, [1.0] * 12)


def test_a_set_notices_packed_rows_that_moved(pytorch):
    small, _ = random_table(pytorch, seeded(), "int8", 6, 4)
    tables = cuembed.TableSet([small], mode="sum")
    tables.forward([[0]])
    small.data.data = small.data.clone()
    with pytest.raises(ValueError, match="table 0 no longer has the memory"):
        tables.forward([[0]])


def blank(target, format, rows, width):
    packed = np.zeros((rows, QuantizedTable.row_bytes(width, format)), np.uint8)
    return QuantizedTable(target.put(packed), format, width=width)


def test_checkpoints_keep_every_byte(mutable, tmp_path):
    path, host = tmp_path / "small.safetensors", load("numpy")
    saved = {format: random_table(mutable, seeded(), format, 9, 7)[0] for format in FORMATS}
    cuembed.save(path, saved | {"plain": mutable.put(np.ones((2, 3)))})
    stored = safetensors.numpy.load_file(path)
    for target in (mutable, host):
        loaded = {format: blank(target, format, 9, 7) for format in FORMATS}
        cuembed.load(path, loaded | {"plain": np.zeros((2, 3))})
        for format, table in saved.items():
            assert_matches(target.get(loaded[format].data), mutable.get(table.data))
            assert_matches(stored[format], mutable.get(table.data))


def test_a_checkpoint_of_another_format_or_width_is_refused(tmp_path):
    path, host = tmp_path / "small.safetensors", load("numpy")
    cuembed.save(path, random_table(host, seeded(), "int4", 9, 15)[0])
    for format, width in [("int8", 4), ("int4", 16)]:
        table = blank(host, format, 9, width)
        with pytest.raises(ValueError, match=f"int4, width 15.* is {format}, width {width}"):
            cuembed.load(path, table)
        assert not table.data.any()
    with pytest.raises(ValueError, match="the table to load it into is not quantized"):
        cuembed.load(path, np.zeros((9, 15), np.float32))


def test_a_set_loads_packed_rows_that_another_program_stored(tmp_path):
    path, packed = tmp_path / "theirs.safetensors", random_packed(seeded(), "int8", 5, 8)
    safetensors.numpy.save_file({"user": packed}, path)
    tables = cuembed.TableSet({"user": blank(load("numpy"), "int8", 5, 8)}, mode="sum")
    cuembed.load(path, tables)
    assert_matches(tables.forward([[3]]), unpack(packed, "int8", 8)[3:4])
