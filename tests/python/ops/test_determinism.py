from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ops.batches import random_batch, seeded

import cuembed

VARIANTS = ["fixed-sum", "csr-sum-weighted", "coo-mean-weighted", "csr-max"]


def make_step(target, variant):
    """A function that runs every operation on numbers whose sums depend on their order."""
    rng = seeded(variant)
    batch = random_batch(rng, variant, 2_000, bags=1_000, hotness=100)
    if batch.weights is not None:
        batch.weights = rng.random(batch.weights.shape, np.float32)
    bags = batch.on(target)
    table = target.put(rng.normal(size=(2_000, 36)), "float32")
    gradient = target.put(rng.normal(size=(1_000, 36)), "float32")

    def step():
        out, t = cuembed.forward(table, **bags, return_transpose=True)
        results = [out, cuembed.backward(gradient, t)]
        results.append(cuembed.backward(gradient, t, compressed=True).values)
        if batch.mode != "max":
            results.append(cuembed.weights_grad(gradient, table, **bags))
        return [hash(target.get(result).tobytes()) for result in results]

    return step


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_bits_at_any_thread_count(backend, set_threads, variant):
    step = make_step(backend, variant)
    expected = step()
    for threads in (1, 2, 3, 16):
        set_threads(threads)
        assert step() == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_bits_under_load(torch_gpu, variant):
    step = make_step(torch_gpu, variant)
    expected = step()
    load, busy = torch_gpu.zeros((1 << 26,), "float32"), torch_gpu.new_stream()
    for _ in range(3):
        with torch_gpu.use(busy):
            for _ in range(30):
                load.sin_()
        assert step() == expected
    torch_gpu.wait()


def test_calls_from_several_threads_at_once(backend):
    steps = [make_step(backend, variant) for variant in VARIANTS]
    expected = [step() for step in steps]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda step: step(), steps * 2)) == expected * 2
