"""What is installed, and what importing it needs."""

from pathlib import Path

import pytest
from support.runtime.programs import run_python

import cuembed

WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "ml_dtypes", "typing_extensions"]))
import numpy, cuembed
out, t = cuembed.forward(numpy.eye(3), [[0, 2]], mode="sum", return_transpose=True)
cuembed.synchronize()
print(cuembed.backward(out, t, compressed=True).norm())
try:
    cuembed.backward(out, t, out_dtype="bfloat16")
except TypeError as error:
    print(error)
"""

AFTER_A_FORK = """
import multiprocessing, numpy, cuembed
def total(_=None):
    return cuembed.forward(numpy.ones((9, 64)), numpy.ones((9000, 9), int), mode="sum").sum()
expected = total()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(total, range(2)) == [expected] * 2)
"""


def test_it_runs_with_no_framework_and_no_gpu():
    norm, error = run_python("-c", WITHOUT_FRAMEWORKS, CUDA_VISIBLE_DEVICES="").splitlines()
    assert float(norm) == 2
    assert "ml_dtypes" in error


def test_importing_it_imports_no_framework():
    loaded = run_python("-c", "import sys, cuembed; print(*sys.modules)").split()
    assert {"torch", "jax", "cupy", "ml_dtypes"}.isdisjoint(loaded)


def test_it_works_in_a_forked_process():
    assert run_python("-c", AFTER_A_FORK, CUEMBED_NUM_THREADS="4").strip() == "True"


def test_thread_count(set_threads):
    code = "import cuembed; print(cuembed.get_num_threads())"
    assert int(run_python("-c", code, CUEMBED_NUM_THREADS="5")) == 5
    set_threads(3)
    assert cuembed.get_num_threads() == 3
    with pytest.raises(ValueError, match="threads is 0"):
        set_threads(0)


def test_the_headers_are_inside():
    assert (Path(cuembed.get_include()) / "cuembed" / "cuembed.hpp").is_file()
    assert run_python("-m", "cuembed", "--include-dir").strip() == cuembed.get_include()


def test_the_cmake_package_is_inside():
    folder = Path(run_python("-m", "cuembed", "--cmake-dir").strip())
    if Path(cuembed.__file__).is_symlink():
        pytest.skip("a build tree has no installed CMake package")
    assert (folder / "cuembedConfig.cmake").is_file()


def test_type_information_is_inside():
    package = Path(cuembed.__file__).parent
    assert (package / "py.typed").is_file() and (package / "_core.pyi").is_file()


@pytest.mark.parametrize("name", cuembed.__all__)
def test_public_names_are_documented(name):
    assert getattr(cuembed, name).__doc__


def test_info():
    text = run_python("-m", "cuembed", "info", CUDA_VISIBLE_DEVICES="")
    for part in (cuembed.__version__, "back ends: cpu", "architectures", "devices: none"):
        assert part in text


def test_info_names_the_gpu(torch_gpu):
    assert torch_gpu.xp.cuda.get_device_name(0) in run_python("-m", "cuembed", "info")
