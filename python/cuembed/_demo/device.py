"""Picks the array library that the demo runs with."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._types import Array


class Device(NamedTuple):
    description: str
    xp: Any

    def put(self, host: Array) -> Array:
        array = self.xp.asarray(host)
        return array.cuda() if self.xp.__name__ == "torch" else array


def choose_device(wanted: str) -> Device:
    """`wanted` is "cpu", "cuda" or "auto"."""
    cpu = f"the CPU ({_core.get_num_threads()} threads) with NumPy"
    if wanted == "cpu":
        return Device(cpu, np)
    try:
        return _find_gpu()
    except RuntimeError as reason:
        if wanted == "cuda":
            raise SystemExit(f"Cannot run on the GPU: {reason}.") from None
        return Device(f"{cpu}, as {reason}", np)


def _find_gpu() -> Device:
    if not _core.cuda_version:
        raise RuntimeError("this build of cuembed is CPU-only")
    try:
        gpu = f"the GPU ({_core.describe_gpus()[0]})"
    except RuntimeError:
        raise RuntimeError("no CUDA device was found") from None
    if find_spec("torch") and import_module("torch").cuda.is_available():
        return Device(f"{gpu} with PyTorch", import_module("torch"))
    if find_spec("cupy"):
        return Device(f"{gpu} with CuPy", import_module("cupy"))
    raise RuntimeError("neither CuPy nor a CUDA build of PyTorch is installed")
