"""GPUs other than the one that was measured: launch bounds, imitation, PTX and contexts."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support.runtime.programs import run_python
from support.vec import compilers

import cuembed
from cuembed import _core

HEADERS = Path(cuembed.get_include())
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)

BOUNDED_KERNELS = """
#include "cuembed/detail/cuda/runtime/launch_bounds.hpp"
using cuembed::detail::cuda::blocks_that_fit;
"""
BOUNDED_KERNEL = """
extern "C" __global__ void __launch_bounds__({0}, blocks_that_fit({0}, 99) + {1})
    of_{0}_threads_and_{1}_more(int* out) {{ *out = 1; }}
"""


def refused_bounds(architecture, folder):
    """The pairs of a block size, and how many blocks a kernel asks for beyond those that fit."""
    source = folder / "bounds.cu"
    kernels = (BOUNDED_KERNEL.format(size, more) for size in BLOCK_SIZES for more in (0, 1))
    source.write_text(BOUNDED_KERNELS + "".join(kernels))
    options = ["-std=c++17", "-cubin", f"-arch=sm_{architecture}", f"-I{HEADERS}"]
    done = subprocess.run(
        [compilers.find_nvcc(), *options, source], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    refused = re.findall(r"of_(\d+)_threads_and_(\d)_more", done.stderr)
    return {(int(size), int(more)) for size, more in refused}


def test_the_assembler_of_every_architecture_takes_our_bounds_and_no_larger_ones(tmp_path):
    listed = subprocess.check_output([compilers.find_nvcc(), "--list-gpu-code"], text=True)
    architectures = [int(number) for number in re.findall(r"sm_(\d+)$", listed, re.MULTILINE)]
    assert 86 in architectures
    for architecture in (number for number in architectures if number >= 80):
        refused = refused_bounds(architecture, tmp_path)
        assert refused == {(size, 1) for size in BLOCK_SIZES}, architecture


def test_every_launch_bound_of_several_blocks_is_fitted():
    text = "".join(header.read_text() for header in HEADERS.rglob("*.cuh"))
    block_counts = re.findall(r"__launch_bounds__\([^,)]*,\s*(\w+)", text)
    assert set(block_counts) == {"1", "blocks_that_fit"}


def test_info_says_which_gpu_is_imitated(torch_gpu):
    real = torch_gpu.xp.cuda.get_device_properties(0)
    if (real.major, real.minor) <= (8, 9):
        pytest.skip("this GPU is no newer than an L4")
    text = run_python("-m", "cuembed", "info", CUEMBED_IMITATE_GPU="l4")
    assert f"imitating sm_89 with {min(real.multi_processor_count, 58)} multiprocessors" in text
    assert "imitating" not in run_python("-m", "cuembed", "info", CUEMBED_IMITATE_GPU="")


def test_the_option_of_the_tests_reaches_the_library(torch_gpu, pytestconfig):
    if not (name := pytestconfig.getoption("--imitate-gpu")):
        pytest.skip("no GPU is being imitated")
    assert _core.describe_gpus()[0] in run_python("-m", "cuembed", "info", CUEMBED_IMITATE_GPU=name)
    assert os.environ["CUEMBED_IMITATE_GPU"] == name


TWO_LOOKUPS = """
import warnings, torch, cuembed
table = torch.ones(4, 4, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        cuembed.forward(table, [[1]], mode="concat")
for warning in caught:
    print(warning.category.__name__, warning.filename, warning.message)
"""


def test_a_build_without_machine_code_warns_once_and_others_never(torch_gpu):
    notice = _core.ptx_notice_for(0)
    expected = [f"RuntimeWarning <string> {notice}"] if notice else []
    assert run_python("-c", TWO_LOOKUPS).splitlines() == expected
    assert ("warning:" in run_python("-m", "cuembed", "info")) == bool(notice)


IN_A_NEW_THREAD = """
import ctypes, sys, torch, cuembed
from concurrent.futures import ThreadPoolExecutor
driver, device = ctypes.CDLL("libcuda.so.1"), int(sys.argv[1])
torch.cuda.set_device(device)
table, out = torch.ones(4, 4, device="cuda"), torch.zeros(1, 4, device="cuda")
indices = torch.tensor([[1, 2]], device="cuda")

def context():
    found = ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(found)) == 0
    return found.value

def look_up():
    before = context()
    cuembed.forward(table, indices, mode="sum", out=out)
    cuembed.forward(table, indices, mode="sum", out=out, return_transpose=True)
    cuembed.synchronize(0)
    return before, context()

def is_active(number):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)

assert ThreadPoolExecutor().submit(look_up).result() == (None, None)
before, after = look_up()
assert before == after != None and out.tolist() == [[2] * 4]
print(*filter(is_active, range(torch.cuda.device_count())))
"""


@pytest.mark.parametrize("device", [0, 1])
def test_a_call_leaves_its_thread_the_context_it_had_and_creates_no_other(torch_gpu, device):
    if device >= torch_gpu.xp.cuda.device_count():
        pytest.skip("there is only one GPU")
    assert run_python("-c", IN_A_NEW_THREAD, str(device)).split() == [str(device)]
