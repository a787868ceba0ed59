"""Types and streams, from each framework's spelling to the bindings', and lists of names."""

import operator
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

# Handles 0 to 2 name the null, legacy and per-thread streams. Any other handle is an address.
_LAST_NAMED_STREAM = 2
_FIRST_ADDRESS = 4096
_MOST_NAMES_SHOWN = 8

# Passed as `partial`, this lets offsets end before the last index but not start after the first,
# which is PyTorch's rule.
OPEN_END: Any = ...
# Passed as `partial`, this says that the offsets leave out the end of the last bag.
ONLY_STARTS: Any = NotImplemented


def wants_nan(nan_if_bad: bool | None) -> bool:
    """By default, a bad entry gives NaN under `torch.inference_mode()`."""
    if nan_if_bad is not None:
        return bool(nan_if_bad)
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_inference_mode_enabled()


def read_integer(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} has type {type(value).__name__}, expected an integer")
    return operator.index(value)


def dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        return str(np.dtype(dtype))
    except (TypeError, ValueError):
        # Other frameworks print their types as "torch.float16" and the like.
        name = str(dtype).rpartition(".")[2]
        return name if name.isidentifier() else repr(dtype)


def stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int | np.integer):
        raise TypeError(
            f"stream has type {type(stream).__name__}, expected a PyTorch or CuPy stream, an "
            "object with __cuda_stream__, or a cudaStream_t as an integer"
        )
    address = int(handle)
    if not (0 <= address <= _LAST_NAMED_STREAM or _FIRST_ADDRESS <= address < 2**64):
        raise ValueError(f"stream is {address}, expected the handle of a CUDA stream")
    return address


def name_difference(found: Collection[str], wanted: Collection[str]) -> str:
    """Says, for an error's message, how two lists of names differ. Empty if they do not."""
    sides = {"it lacks": set(wanted) - set(found), "it has": set(found) - set(wanted)}
    return ", and ".join(f"{words} {_listing(names)}" for words, names in sides.items() if names)


def _listing(names: Collection[str]) -> str:
    shown = ", ".join(sorted(map(repr, names))[:_MOST_NAMES_SHOWN])
    more = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
