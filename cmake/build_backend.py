"""scikit-build-core's build backend, which also asks for nvcc from PyPI when none is installed."""

import os
import shutil
import sys

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

PIP_TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"

Settings = dict[str, str | list[str]] | None


def has_nvcc() -> bool:
    """Looks in the same places as cuda.cmake."""
    root = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    names = [os.environ.get("CUDACXX"), "nvcc", f"{root}/bin/nvcc"]
    return any(shutil.which(name) for name in names if name)


def toolkit_requirements() -> list[str]:
    wanted = os.environ.get("CUEMBED_CUDA", "").upper() not in ("OFF", "0")
    return [PIP_TOOLKIT] if wanted and sys.platform == "linux" and not has_nvcc() else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + toolkit_requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + toolkit_requirements()
