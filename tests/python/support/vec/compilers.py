"""The compilers that vec is written for. Each raises on a warning, and skips if it is missing."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cuembed._runtime.paths import get_vec_header

SOURCES = Path(__file__).parents[3] / "vec"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def joined_header():
    return Path(get_vec_header()).read_text()


def missing(name):
    if os.environ.get("CUEMBED_REQUIRE_COMPILERS"):
        pytest.fail(f"{name} is not installed", pytrace=False)
    pytest.skip(f"{name} is not installed")


def toolkits():
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    return [Path(root) for root in roots if root] + [Path(p, "nvidia", "cu13") for p in sys.path]


def program(name, *others):
    found = (shutil.which(candidate) for candidate in others if candidate)
    return next(filter(None, found), None) or missing(name)


def compile_source(command, source, output, **environment):
    """Compiles with no include path: what the source needs of ours, it holds."""
    path = output.with_suffix(".cu")
    path.write_text(source)
    done = subprocess.run(
        [*command, "-std=c++17", path, "-o", output],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[:6000]
    return output


def host(source, output, *options):
    compiler = program("a C++ compiler", os.environ.get("CXX"), "c++", "g++")
    return compile_source([compiler, *WARNINGS, "-Wpedantic", *options, "-xc++"], source, output)


def find_nvcc():
    places = [os.environ.get("CUDACXX"), "nvcc", *(root / "bin/nvcc" for root in toolkits())]
    return program("nvcc", *places)


def nvcc(source, output, *options):
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra"]
    return compile_source([find_nvcc(), *strict, *options], source, output)


def hipcc(source, output, *options):
    command = [program("hipcc", "hipcc"), "--offload-arch=gfx90a", *WARNINGS, *options, "-x", "hip"]
    return compile_source(command, source, output, HIP_PLATFORM="amd")


def load_nvrtc():
    for root in toolkits():
        for path in sorted(root.glob("lib*/libnvrtc.so.1[2-9]")):
            # NVRTC opens this by name, and pip's folder is on no search path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return missing("NVRTC")


def skip_optimizing_in_nvrtc():
    """Options under which NVRTC compiles several times faster. Most of CUDA 12 lacks them."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    load_nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return ["--Ofast-compile=max"] if major.value >= 13 else []


def nvrtc(source, *options):
    """The PTX of a source, for which no header at all is available."""
    library, handle = load_nvrtc(), ctypes.c_void_p()
    created = library.nvrtcCreateProgram(
        ctypes.byref(handle), source.encode(), b"source.cu", 0, None, None
    )
    assert created == 0

    def text_of(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{what}")(handle, buffer)
        return buffer.value.decode()

    words = [option.encode() for option in ("--std=c++17", *options)]
    try:
        status = library.nvrtcCompileProgram(
            handle, len(words), (ctypes.c_char_p * len(words))(*words)
        )
        log = text_of("ProgramLog")
        assert status == 0 and not log, log[:6000]
        return text_of("PTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(handle))


def in_parallel(function, items):
    has_affinity = hasattr(os, "sched_getaffinity")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if has_affinity else None) as pool:
        return list(pool.map(function, items))
