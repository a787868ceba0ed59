"""Which nvcc a source install asks for, and what the build does with one that cannot compile."""

import importlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.vec.compilers import program

ROOT = Path(__file__).parents[3]
REFUSAL = "exception specification is incompatible"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")


@pytest.fixture
def build_backend(monkeypatch):
    pytest.importorskip("scikit_build_core")
    monkeypatch.syspath_prepend(ROOT / "cmake")
    for name in ("CUEMBED_CUDA", "CUDAHOSTCXX"):
        monkeypatch.delenv(name, raising=False)
    module = importlib.import_module("build_backend")
    monkeypatch.setattr(module, "has_nvcc", lambda: False)
    return module


def write_program(path, commands):
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("glibc", "gcc", "wanted"),
    [
        (28, 11, "==13.0.*"),
        (41, 15, "==13.0.*"),
        (42, 15, "==13.2.*"),
        (41, 16, "==13.4.*"),
        (43, 16, "==13.4.*"),
        (99, 15, ">=13.4,<14"),
        (43, 99, ">=13.4,<14"),
    ],
)
def test_the_oldest_nvcc_that_fits_is_taken(
    build_backend, monkeypatch, tmp_path, glibc, gcc, wanted
):
    macros = f"echo '#define __GNUC__ {gcc}'; echo '#define __GLIBC_MINOR__ {glibc}'"
    monkeypatch.setenv("CUDAHOSTCXX", write_program(tmp_path / "g++", macros))
    assert build_backend.toolkit_requirements() == [build_backend.PIP_TOOLKIT + wanted]


def test_the_real_compiler_tells_its_versions(build_backend):
    library, version = platform.libc_ver()
    if library != "glibc" or not shutil.which("gcc"):
        pytest.skip("this is not GCC on glibc")
    gcc = subprocess.check_output(["gcc", "-dumpversion"], text=True)
    assert build_backend.host_versions() == (int(version.split(".")[1]), int(gcc.split(".")[0]))


def test_a_missing_compiler_is_left_to_cmake_to_report(build_backend, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDAHOSTCXX", str(tmp_path / "none"))
    assert build_backend.toolkit_requirements() == [build_backend.PIP_TOOLKIT + "==13.0.*"]


def test_free_threaded_python_is_refused_before_anything_is_fetched(build_backend, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(SystemExit, match="free-threaded"):
        build_backend.get_requires_for_build_wheel()


def configure(folder, nvidia_smi, **settings):
    """CMake's status and words, for a project that only chooses its back ends."""
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(choice LANGUAGES NONE)\n"
        f'set(CUEMBED_CUDA $ENV{{CUEMBED_CUDA}})\ninclude("{ROOT}/cmake/cuda.cmake")\n'
        'message(STATUS "with CUDA: ${CUEMBED_WITH_CUDA}")\n'
    )
    write_program(folder / "nvidia-smi", nvidia_smi)
    environment = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "CUDACXX": write_program(folder / "nvcc", f"echo '{REFUSAL}' >&2; exit 2"),
        "CUEMBED_CUDA": "AUTO",
    }
    done = subprocess.run(
        [program("cmake", "cmake"), "-S", folder, "-B", folder / "build"],
        env=environment | settings,
        capture_output=True,
        text=True,
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("nvidia_smi", ["exit 127", "echo 'NVML library version: 580.1'; exit 18"])
def test_without_a_gpu_a_broken_nvcc_gives_the_cpu_back_end(tmp_path, nvidia_smi):
    status, text = configure(tmp_path, nvidia_smi)
    assert status == 0, text
    assert "with CUDA: 0" in text and REFUSAL in text


@pytest.mark.parametrize(
    ("nvidia_smi", "settings"),
    [("echo 9.0", {}), ("exit 127", {"CUEMBED_CUDA": "ON"}), ("exit 127", {"CUDAARCHS": "90"})],
)
def test_it_is_an_error_where_cuda_is_wanted(tmp_path, nvidia_smi, settings):
    status, text = configure(tmp_path, nvidia_smi, **settings)
    assert status != 0
    assert REFUSAL in text and "Set CUDACXX" in text and "CUEMBED_CUDA=OFF" in text
