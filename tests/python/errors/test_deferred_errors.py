"""How an error gets from the GPU to the caller."""

import numpy as np
import pytest
from support.ops.batches import VARIANTS, counting_table, make_table, random_batch, seeded
from support.ops.checks import assert_matches, assert_rows
from support.targets import drain_errors

import cuembed


def look_up(target, index, **options):
    table, indices = target.put(counting_table()), target.put([[1, index]])
    return cuembed.forward(table, indices, mode="sum", **options)


def test_synchronize_raises_once(gpu):
    out = look_up(gpu, 6)
    with pytest.raises(IndexError, match="forward: index 6 at position 1"):
        cuembed.synchronize()
    cuembed.synchronize()
    assert_rows(gpu, out, [2])


def test_the_next_call_raises_and_does_not_run(gpu):
    look_up(gpu, 6)
    gpu.wait()
    out = gpu.nans((1, 4))
    with pytest.raises(IndexError, match=r"index 6 .* earlier call.* did not run"):
        look_up(gpu, 4, out=out)
    assert_rows(gpu, out, [np.nan])
    assert_rows(gpu, look_up(gpu, 4, out=out), [7])


def test_a_wait_for_the_count_raises(gpu):
    gradient = gpu.put(np.ones((1, 4)))
    gpu.spin()
    t = cuembed.transpose(gpu.put([[1, 6]]), num_rows=6, mode="sum")
    with pytest.raises(IndexError, match="transpose: index 6"):
        cuembed.backward(gradient, t, compressed=True)


def test_each_stream_has_its_own_record(gpu):
    faulty, clean = gpu.new_stream(), gpu.new_stream()
    look_up(gpu, 6, stream=faulty)
    gpu.wait()
    look_up(gpu, 4)
    look_up(gpu, 4, stream=clean)
    cuembed.synchronize(clean)
    with pytest.raises(IndexError, match="index 6"):
        cuembed.synchronize(faulty)


def test_synchronize_covers_every_record(gpu):
    streams = [gpu.new_stream(), gpu.new_stream()]
    look_up(gpu, 6, stream=streams[0])
    look_up(gpu, 7, stream=streams[1])
    assert sorted(str(error)[:16] for error in drain_errors()) == [
        "forward: index 6",
        "forward: index 7",
    ]


def test_blocking_makes_the_faulty_call_raise(gpu, monkeypatch):
    monkeypatch.setenv("CUEMBED_BLOCKING", "1")
    with pytest.raises(IndexError, match="index 6") as caught:
        look_up(gpu, 6)
    assert "earlier" not in str(caught.value)
    assert_rows(gpu, look_up(gpu, 4), [7])


def test_jax_calls_wait_and_so_raise(jax_gpu):
    with pytest.raises(IndexError, match="index 6"):
        look_up(jax_gpu, 6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_bad_index_counts_as_absent(torch_gpu, variant):
    rng = seeded(variant)
    table = torch_gpu.put(make_table(rng, 50, 8), "float32")
    batch = random_batch(rng, variant, 50, bags=400, padding_idx=2**20)

    def results(padding_idx):
        bags, errors = {**batch.on(torch_gpu), "padding_idx": padding_idx}, []
        out, t = cuembed.forward(table, **bags, return_transpose=True)
        errors += drain_errors()
        arrays = [out, cuembed.backward(out, t), *t.to_coo()[:2]]
        if batch.mode != "max":
            arrays.append(cuembed.weights_grad(out, table, **bags))
            errors += drain_errors()
        return [torch_gpu.get(array) for array in arrays], errors

    (padded, no_errors), (faulty, errors) = results(2**20), results(None)
    assert no_errors == []
    assert [type(error) for error in errors] == [IndexError] * (1 if batch.mode == "max" else 2)
    for got, expected in zip(faulty, padded, strict=True):
        assert_matches(got, expected)


@pytest.mark.parametrize(
    "bags",
    [
        {"indices": [1, 6], "offsets": [0, 2]},
        {"indices": [1, 2], "offsets": [0, 40]},
        {"indices": [1, 2], "bag_ids": [0, 1], "batch_size": 1},
    ],
    ids=["index", "offset", "bag_id"],
)
def test_what_is_made_from_bad_input_is_marked(gpu, bags):
    gradient = gpu.put(np.ones((1, 4)))
    t = cuembed.transpose(**{**bags, "indices": gpu.put(bags["indices"])}, num_rows=6, mode="sum")
    assert len(drain_errors()) == 1
    marked = cuembed.backward(gradient, t, compressed=True)
    t = cuembed.transpose(gpu.put([[1]]), num_rows=6, mode="sum")
    clean = cuembed.backward(gradient, t, compressed=True)
    grads = [marked, marked * 2, clean + marked, clean + clean]
    assert [bool(grad._faulty) for grad in grads] == [True, True, True, False]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_transpose_of_noise_is_safe_to_use(torch_gpu, mode):
    rng = seeded(mode)
    indices, offsets = rng.integers(0, 5, 20_000), rng.integers(-2_000, 22_000, 5_001)
    table, indices, offsets = (torch_gpu.put(a) for a in (counting_table(), indices, offsets))
    out, t = cuembed.forward(table, indices, offsets, mode=mode, return_transpose=True)
    assert len(drain_errors()) == 1
    bag_ids = torch_gpu.get(t.to_coo()[1])
    assert ((bag_ids >= 0) & (bag_ids < 5_000)).all()
    assert_rows(torch_gpu, cuembed.backward(torch_gpu.xp.ones_like(out), t)[5:], [0])
