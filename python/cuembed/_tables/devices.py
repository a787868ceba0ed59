"""Finds the device that a table names, and brings arrays there."""

import re
import sys
from importlib.util import find_spec

import numpy as np

from .. import _core
from .._frameworks import FRAMEWORKS, load_adapter
from .._types import Array

_DLPACK_CUDA = 2


def array_on(subject: str, device: object) -> tuple[Array, str]:
    """An array of a framework that can allocate on `device`, and that device's full name."""
    where = f"{subject}: device is {device!r}"
    name = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if name is None:
        raise ValueError(f"{where}, expected 'cuda', 'cuda:N' or 'cpu'")
    if name[0] == "cpu":
        return np.empty(0), "cpu"
    if not _core.cuda_version:
        raise ValueError(f"{where}, but {_core.how_to_build_cuda}")
    try:
        count = len(_core.describe_gpus())
    except RuntimeError as error:
        raise ValueError(
            f"{where}, but there is no GPU ({error}); pass device='cpu' to keep it in RAM"
        ) from None
    number = None if name[1] is None else int(name[1])
    if (number or 0) >= count:
        raise ValueError(f"{where}, but there are {count} GPUs")
    # One that the program uses already comes first.
    for module in sorted(("torch", "cupy"), key=lambda each: each not in sys.modules):
        array = load_adapter(module).example_on_gpu(number) if find_spec(module) else None
        if array is not None:
            return array, device_of(array)
    raise ValueError(f"{where}, which needs CuPy, or PyTorch with CUDA, to allocate arrays there")


def device_of(array: Array) -> str:
    kind, number = array.__dlpack_device__()
    return f"cuda:{number}" if kind == _DLPACK_CUDA else "cpu"


def on_host(array: Array) -> Array:
    """Integers or float32 numbers of any framework and device, as a NumPy array."""
    adapter = FRAMEWORKS[type(array)][0]
    return np.asarray(array) if adapter is None else adapter.to_numpy(array)


def beside(example: Array, array: Array) -> Array:
    """`array` itself if it is on the device of `example`, and otherwise a copy there."""
    device = device_of(example)
    if device_of(array) == device:
        return array
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return array.to(device)
    host = np.require(on_host(array), requirements=["C", "W"])
    if device == "cpu":
        return host
    upload = FRAMEWORKS.adapter_of(example).upload
    if torch and isinstance(example, torch.Tensor) and host.dtype.name == "bfloat16":
        # PyTorch does not know the bfloat16 of ml_dtypes.
        return upload(example, host.view(np.int16)).view(torch.bfloat16)
    return upload(example, host)


def framework_for(dtype: str) -> Array | None:
    """A `like` for `in_framework_of` whose framework has `dtype`, or None if any will do.

    A dynamic table's rows come in the framework of their numbers, and only PyTorch always has
    bfloat16.
    """
    torch = sys.modules.get("torch")
    return torch.empty(0, device="cpu") if torch and dtype == "bfloat16" else None


def in_framework_of(like: Array | None, array: Array) -> Array:
    """The same memory, as an array of the framework of `like` if that is given."""
    if like is None or (adapter := FRAMEWORKS.adapter_of(like)) is FRAMEWORKS.adapter_of(array):
        return array
    return adapter.namespace(like).from_dlpack(array)
