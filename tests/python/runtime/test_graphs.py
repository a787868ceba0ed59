"""Calls under CUDA graph capture."""

import numpy as np
import pytest
from support.ops.batches import counting_table, make_batch, seeded, skewed_rows
from support.ops.checks import assert_matches, assert_rows

import cuembed

ROWS = 5_000


def fresh_batch(variant, lookups, seed):
    rng = seeded(variant, seed)
    lengths = np.full(lookups // 10, 10)
    if not variant.startswith("fixed"):
        lengths = rng.multinomial(lookups, rng.dirichlet(np.full(lookups // 10, 0.3)))
    return make_batch(rng, variant, lengths, skewed_rows(rng, ROWS, lookups))


def refill(target, bags, batch):
    for name, values in vars(batch).items():
        if isinstance(values, np.ndarray):
            bags[name][...] = target.put(values)
    target.wait()


@pytest.mark.parametrize("lookups", [100, 50_000])
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted", "coo-max", "fixed-concat"])
def test_a_replay_with_new_indices_equals_the_plain_run(gpu, variant, lookups):
    table = gpu.put(seeded(0).normal(size=(ROWS, 32)), "float32")
    bags = fresh_batch(variant, lookups, 0).on(gpu)

    def step():
        out, t = cuembed.forward(table, **bags, return_transpose=True)
        results = [out, cuembed.backward(out, t)]
        if bags["mode"] != "max":
            t = cuembed.transpose(**bags, num_rows=ROWS)
            results.append(cuembed.weights_grad(out, table, **bags))
        grad = cuembed.backward(out, t, compressed=True, capacity=ROWS)
        return [*results, grad.rows, grad.values, grad.count, grad.to_dense()]

    stream = gpu.new_stream()
    captured, replay = gpu.capture(stream, step)
    for seed in (1, 2):
        refill(gpu, bags, fresh_batch(variant, lookups, seed))
        replay()
        cuembed.synchronize(stream)
        for got, expected in zip(captured, step(), strict=True):
            assert_matches(gpu.get(got), gpu.get(expected))


def test_partial_offsets_in_a_fixed_buffer(gpu):
    table, indices = gpu.put(counting_table()), gpu.put([0, 1, 2, 5, 99])
    offsets, stream = gpu.put([0, 1, 1]), gpu.new_stream()
    out, replay = gpu.capture(
        stream, lambda: cuembed.forward(table, indices, offsets, mode="sum", partial=True)
    )
    offsets[...] = gpu.put([0, 2, 4])
    gpu.wait()
    replay()
    cuembed.synchronize(stream)
    assert_rows(gpu, out, [3, 9])


def test_a_graph_reports_to_the_stream_that_captured_it(gpu):
    table, indices, stream = gpu.put(counting_table()), gpu.put([[1, 6]]), gpu.new_stream()
    _, replay = gpu.capture(stream, lambda: cuembed.forward(table, indices, mode="sum"))
    for _ in range(2):
        replay()
        with pytest.raises(IndexError, match="index 6 at position 1"):
            cuembed.synchronize(stream)


def test_later_arrays_do_not_share_memory_with_a_graph(gpu):
    table, stream = gpu.put(counting_table()), gpu.new_stream()
    indices = gpu.put(np.ones((1_000, 4), np.int32))

    def step():
        out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
        return cuembed.backward(out, t)

    grad, replay = gpu.capture(stream, step)
    with gpu.use(stream):
        later = [gpu.put(np.full(128, 5, np.int32)) for _ in range(400)]
        replay()
        assert_rows(gpu, grad, [0, 32_000, 0, 0, 0, 0])
        assert (gpu.get(gpu.xp.concatenate(later)) == 5).all()


@pytest.mark.parametrize("need", ["list", "count", "to_coo", "synchronize", "synchronize_stream"])
def test_what_needs_the_host_raises_and_the_capture_goes_on(gpu, need):
    table, indices, stream = gpu.put(counting_table()), gpu.put([[1, 4]]), gpu.new_stream()

    def step():
        out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
        with pytest.raises(RuntimeError, match="graph is being captured"):
            {
                "list": lambda: cuembed.forward(table, [[1]], mode="sum"),
                "count": lambda: cuembed.backward(out, t, compressed=True),
                "to_coo": t.to_coo,
                "synchronize": cuembed.synchronize,
                "synchronize_stream": lambda: cuembed.synchronize(stream),
            }[need]()
        return out

    out, replay = gpu.capture(stream, step)
    replay()
    cuembed.synchronize(stream)
    assert_rows(gpu, out, [7])


def test_a_capture_neither_blocks_nor_raises_an_earlier_error(gpu, monkeypatch):
    table, indices, stream = gpu.put(counting_table()), gpu.put([[1, 4]]), gpu.new_stream()
    cuembed.forward(table, [[6]], mode="sum", stream=stream)
    gpu.wait()
    monkeypatch.setenv("CUEMBED_BLOCKING", "1")
    out, replay = gpu.capture(stream, lambda: cuembed.forward(table, indices, mode="sum"))
    replay()
    with pytest.raises(IndexError, match="index 6"):
        cuembed.synchronize(stream)
    assert_rows(gpu, out, [7])
