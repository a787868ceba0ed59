import re

import pytest
from support.runtime.programs import run_python


def run_demo(*arguments, without=(), **environment):
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({without}));"
        "runpy.run_module('cuembed', run_name='__main__')"
    )
    return run_python("-c", code, "demo", *arguments, **environment)


def assert_it_learns(text):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", text)]
    assert losses[-1] < losses[0] / 5
    accuracy, baseline = re.search(r"accuracy: (\S+)%.* baseline: (\S+)%", text).groups()
    assert float(accuracy) > 70 and 5 < float(baseline) < 35
    assert re.search(r"[1-9][\d,]+ lookups a second", text)
    quantized = re.findall(r"(int\d|fp8_\w+) +(\d+) MiB +(\S+)%", text)
    assert [int(size) for _, size, _ in quantized] == [10, 5, 10, 10]
    assert all(abs(float(kept) - float(accuracy)) < 2 for *_, kept in quantized)


def test_on_the_cpu_with_only_numpy():
    text = run_demo(without=["torch", "cupy", "jax", "ml_dtypes"])
    assert "Running on the CPU" in text
    assert_it_learns(text)


def test_on_the_gpu(gpu):
    is_torch = gpu.xp.__name__ == "torch"
    text = run_demo(without=[] if is_torch else ["torch"])
    assert re.search(f"Running on the GPU .* with {'PyTorch' if is_torch else 'CuPy'}", text)
    assert_it_learns(text)


def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(AssertionError, match="Cannot run on the GPU"):
        run_demo("--device", "cuda", CUDA_VISIBLE_DEVICES="")
