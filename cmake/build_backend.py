"""scikit-build-core's build backend, which also asks for nvcc from PyPI when none is installed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

PIP_TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"
# Each release of nvcc, with the newest glibc 2.x and GCC that it is known to work with. The first
# that fits is taken, since a driver compiles no PTX that is newer than itself.
NVCC_RELEASES = [("13.0", 41, 15), ("13.2", 43, 15), ("13.4", 43, 16)]

Settings = dict[str, str | list[str]] | None


def has_nvcc() -> bool:
    """Looks in the same places as cuda.cmake."""
    root = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    names = [os.environ.get("CUDACXX"), "nvcc", f"{root}/bin/nvcc"]
    return any(shutil.which(name) for name in names if name)


def host_versions() -> tuple[int, int]:
    """glibc's minor version and GCC's major one, as nvcc's host compiler has them, or else 0."""
    compiler = shlex.split(os.environ.get("CUDAHOSTCXX") or "gcc")
    try:
        macros = subprocess.run(
            [*compiler, "-E", "-dM", "-xc++", "-"],
            input="#include <cstdlib>",
            capture_output=True,
            text=True,
        ).stdout
    except OSError:
        return 0, 0
    numbers = dict(re.findall(r"^#define (\w+) (\d+)$", macros, re.MULTILINE))
    return int(numbers.get("__GLIBC_MINOR__", 0)), int(numbers.get("__GNUC__", 0))


def toolkit_for(glibc: int, gcc: int) -> str:
    for release, newest_glibc, newest_gcc in NVCC_RELEASES:
        if glibc <= newest_glibc and gcc <= newest_gcc:
            return f"{PIP_TOOLKIT}=={release}.*"
    return f"{PIP_TOOLKIT}>={NVCC_RELEASES[-1][0]},<14"


def toolkit_requirements() -> list[str]:
    wanted = os.environ.get("CUEMBED_CUDA", "").upper() not in ("OFF", "0")
    if not wanted or sys.platform != "linux" or has_nvcc():
        return []
    return [toolkit_for(*host_versions())]


def refuse_free_threading() -> None:
    """The bindings rely on the GIL to guard their records."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit("cuembed does not support free-threaded Python: use a build with the GIL")


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    refuse_free_threading()
    return build.get_requires_for_build_wheel(config_settings) + toolkit_requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    refuse_free_threading()
    return build.get_requires_for_build_editable(config_settings) + toolkit_requirements()
