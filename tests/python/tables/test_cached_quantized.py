"""A quantized table behind a cache gives the bits that it gives without one."""

from functools import partial

import numpy as np
import pytest
from support.ops.batches import VARIANTS, random_batch, seeded
from support.ops.layouts import put_with_gaps
from support.tables.caches import assert_same, cache_on, counted, look_up
from support.tables.packing import FORMATS
from support.tables.sets import make_model, random_set_batch, set_bags
from support.targets import NumPy

import cuembed

ROWS = 300


def random_host(rng, format, width, rows=ROWS):
    return cuembed.quantize(rng.standard_normal((rows, width), np.float32), format)


def twins(target, host, cache_rows):
    plain = cuembed.QuantizedTable(target.put(host.data), host.format, width=host.shape[1])
    return plain, cache_on(target, host, cache_rows)


def assert_same_lookups(target, rng, tables, variant, **options):
    batch = random_batch(rng, variant, ROWS, **options).on(target)
    expected, found = (cuembed.forward(table, **batch) for table in tables)
    assert target.owns(found)
    assert found.dtype == expected.dtype
    assert_same(found, expected)


@pytest.mark.parametrize("cache_rows", [1, 40, ROWS])
@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_lookup(backend, format, cache_rows):
    rng = seeded(format, cache_rows)
    for width in (1, 6, 33, 128):
        tables = twins(backend, random_host(rng, format, width), cache_rows)
        assert (tables[1].shape, tables[1].dtype) == ((ROWS, width), np.float32)
        for variant in VARIANTS:
            assert_same_lookups(backend, rng, tables, variant, padding_idx=rng.choice([None, -1]))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_rows_at_odd_addresses_with_gaps(backend, format):
    rng = seeded(format)
    packed = random_host(rng, format, 16).data
    plain, host = (
        cuembed.QuantizedTable(put_with_gaps(target, packed, "uint8")[0], format)
        for target in (backend, NumPy())
    )
    tables = plain, cache_on(backend, host, 40)
    for variant in ("fixed-sum", "csr-mean-weighted", "fixed-concat"):
        assert_same_lookups(backend, rng, tables, variant)


@pytest.mark.parametrize("features", [[1], [0, 1, 2, 3, 1]])
@pytest.mark.parametrize("layout", ["fixed", "csr", "coo"])
def test_a_set_of_cached_and_plain_tables_of_several_formats(backend, layout, features):
    rng = seeded(layout)
    model = make_model(rng, [(50, 8), (90, 7), (70, 16), (30, 4)], "sum+mean+max", features)
    formats = ["int8", "int4", "fp8_e4m3"]
    pairs = [
        twins(backend, random_host(rng, format, table.shape[1], len(table)), 20)
        for format, table in zip(formats, model.tables, strict=False)
    ]
    floats = model.tables[3].astype(np.float16)
    plain = [*(pair[0] for pair in pairs), backend.put(floats)]
    mixed = [pairs[0][1], pairs[1][1], plain[2], cache_on(backend, floats, 5)]
    sets = [cuembed.TableSet(own, mode=model.modes, features=features) for own in (mixed, plain)]
    for _ in range(3):
        bags = set_bags(backend, model, random_set_batch(rng, model, layout))
        assert_same(*(each.forward(**bags) for each in sets))


def test_prefetched_rows_are_hits_and_nothing_is_written_back(backend):
    host = random_host(seeded(), "int4", 9)
    host.data.flags.writeable = False
    cached = cache_on(backend, host, 32)
    cached.prefetch(backend.put([5, 7]))
    assert counted(cached, lambda: look_up(backend, cached, [5, 7, 9]))["hits"] == 2
    for first in range(0, ROWS, 20):
        found = look_up(backend, cached, range(first, first + 20))
        np.testing.assert_allclose(found, host.dequantize()[first : first + 20], atol=1e-6)
    cached.flush()
    assert cached.stats()["evictions"] > 0
    assert cached.stats()["write_backs"] == 0


def test_a_table_of_tensors(pytorch):
    host = cuembed.quantize(pytorch.xp.randn(ROWS, 8), "int8")
    cached = cache_on(pytorch, host, 10)
    assert cached.host_table is host
    assert cached.dtype == pytorch.xp.float32
    np.testing.assert_allclose(look_up(pytorch, cached, [3]), host.dequantize()[3:4], atol=1e-6)
    host.data.data = host.data.clone()
    with pytest.raises(ValueError, match="no longer has the memory"):
        look_up(pytorch, cached, [3])


@pytest.mark.parametrize("through_cache", [True, False])
def test_a_load_reaches_the_cached_rows(backend, tmp_path, through_cache):
    plain, stored = twins(backend, random_host(seeded(1), "int4", 7), 10)
    cached = cache_on(backend, random_host(seeded(2), "int4", 7), 10)
    look_up(backend, cached, [1, 2])
    cuembed.save(tmp_path / "file", stored)
    cuembed.load(tmp_path / "file", cached if through_cache else cached.host_table)
    assert_same(look_up(backend, cached, [1, 2]), look_up(backend, plain, [1, 2]))
    with pytest.raises(ValueError, match=r"quantized \(int4, width 7\) in the file"):
        cuembed.load(tmp_path / "file", cache_on(backend, random_host(seeded(), "int4", 8), 10))


def test_whatever_trains_is_refused(backend):
    cached = cache_on(backend, random_host(seeded(), "int8", 4), 10)
    bags, gradient = backend.put([[1, 2]]), backend.put(np.ones((1, 4), np.float32))
    for call in (
        lambda: cuembed.forward(cached, bags, mode="sum", return_transpose=True),
        lambda: cuembed.weights_grad(gradient, cached, bags, mode="sum"),
        lambda: cuembed.optim.Ftrl(cached, 0.1),
        lambda: cuembed.optim.SGD(cuembed.TableSet([cached], mode="sum"), 0.1),
    ):
        with pytest.raises(TypeError, match="quantized table is only for forward"):
            call()


def test_a_bad_index_is_an_error_and_on_a_gpu_spoils_only_its_bag(backend):
    cached = cache_on(backend, random_host(seeded(), "int8", 4), 10)
    with pytest.raises(IndexError, match=f"index {ROWS} at position 3"):
        out = cuembed.forward(cached, backend.put([[1, 2], [3, ROWS]]), mode="sum")
        assert np.isnan(backend.get(out)).tolist() == [[False] * 4, [True] * 4]
        cuembed.synchronize()


def test_a_graph_replays_lookups_of_other_rows(torch_gpu):
    plain, cached = twins(torch_gpu, random_host(seeded(), "int8", 24), 16)
    bags = torch_gpu.put(np.zeros((8, 3), np.int64))
    stream, pool = torch_gpu.new_stream(), partial(cuembed.forward, cached, bags, mode="sum")
    torch_gpu.wait()
    with torch_gpu.use(stream):
        pool()
    out, replay = torch_gpu.capture(stream, pool)
    for seed in range(3):
        bags.copy_(torch_gpu.put(seeded(seed).integers(0, ROWS, (8, 3))))
        torch_gpu.wait()
        replay()
        torch_gpu.wait()
        assert_same(out, cuembed.forward(plain, bags, mode="sum"))


def test_tables_of_raw_ids_are_refused():
    dynamic = cuembed.DynamicTable(4)
    for table in (dynamic, cuembed.quantize(dynamic, "int8")):
        with pytest.raises(TypeError, match="looked up by raw ids"):
            cuembed.CachedTable(table, 4, "cpu")
