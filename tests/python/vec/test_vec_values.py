"""vec gives what NumPy and ml_dtypes give: the same code and values on the host and on the GPU."""

import ctypes
from functools import cache

import numpy as np
import pytest
from support.vec import compilers, conversions, functions, operators, shapes
from support.vec.suites import UNWRITTEN, source_of

GROUPS = {
    "conversions": conversions.suites,
    "operators": operators.suites,
    "functions": functions.suites,
    "shapes": shapes.suites,
    "cuda_types": shapes.with_cuda_types,
}
PORTABLE = [group for group in GROUPS if group != "cuda_types"]


@cache
@np.errstate(all="ignore")
def suites_of(group):
    return list(GROUPS[group]())


def source_in(group, suites=None):
    includes = "" if group in PORTABLE else shapes.CUDA_HEADERS
    return source_of(suites or suites_of(group), includes)


def assert_none(failures):
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("group", GROUPS)
def test_on_the_host(group, tmp_path):
    path = tmp_path / "suites.so"
    if group in PORTABLE:
        compilers.host(source_in(group), path, "-O1", "-shared", "-fPIC")
    else:  # nvcc knows where CUDA's headers are
        compilers.nvcc(source_in(group), tmp_path / "suites.o", "-x=c++", "-c", "-Xcompiler=-fPIC")
        compilers.host("int linked;", path, "-shared", "-fPIC", tmp_path / "suites.o")
    library, failures = ctypes.CDLL(str(path)), []
    for suite in suites_of(group):
        output = np.full(suite.output_bytes, UNWRITTEN, np.uint8)
        addresses = [ctypes.c_void_p(array.ctypes.data) for array in (*suite.inputs, output)]
        library[suite.name](*addresses, suite.stride, suite.rows)
        failures += suite.failures(output)
    assert_none(failures)


def compile_for_gpu(folder, paths, machine, files_a_group):
    """(cubin, suites) for all suites, with the code paths of one architecture built for another."""
    shares = [
        (group, first, suites_of(group)[first::count])
        for group in GROUPS
        for count in [files_a_group if group in PORTABLE else 1]
        for first in range(count)
    ]

    def build(share):
        group, first, suites = share
        options = ["-cubin", f"-gencode=arch=compute_{paths},code=sm_{machine}"]
        path = folder / f"{group}{first}.cubin"
        return compilers.nvcc(source_in(group, suites), path, *options), suites

    return compilers.in_parallel(build, shares)


@pytest.mark.parametrize("paths", ["own", "80"])
def test_on_the_gpu(cupy_gpu, paths, tmp_path):
    """sm_80 has no fp8 instructions and few for bfloat16, so it runs other code."""
    cupy, failures = cupy_gpu.xp, []
    machine = cupy.cuda.Device().compute_capability
    for path, suites in compile_for_gpu(tmp_path, machine if paths == "own" else paths, machine, 4):
        module = cupy.RawModule(path=str(path))
        for suite in suites:
            inputs = [cupy.asarray(array.view(np.uint8)) for array in suite.inputs]
            output = cupy.asarray(np.full(suite.output_bytes, UNWRITTEN, np.uint8))
            arguments = (*inputs, output, np.int32(suite.stride), np.int32(suite.rows))
            module.get_function(suite.name)((64,), (64,), arguments)
            failures += suite.failures(output.get())
    assert_none(failures)


@pytest.mark.parametrize("paths", ["80", "90"])
def test_nvcc_compiles_them(paths, tmp_path):
    for path, suites in compile_for_gpu(tmp_path, paths, "90", 1):
        cubin = path.read_bytes()
        assert all(suite.name.encode() in cubin for suite in suites)


def test_nvrtc_compiles_them_with_no_header():
    options = ["--gpu-architecture=compute_90", *compilers.skip_optimizing_in_nvrtc()]

    def build(group):
        return compilers.nvrtc(source_in(group), *options)

    for group, ptx in zip(PORTABLE, compilers.in_parallel(build, PORTABLE), strict=True):
        assert all(f".entry {suite.name}(" in ptx for suite in suites_of(group))


def test_hipcc_compiles_them(tmp_path):
    def build(group):
        options = ["-O1", "-c", "--cuda-device-only"]
        return compilers.hipcc(source_in(group), tmp_path / f"{group}.o", *options).read_bytes()

    for group, code in zip(PORTABLE, compilers.in_parallel(build, PORTABLE), strict=True):
        assert all(f"{suite.name}.kd".encode() in code for suite in suites_of(group))
