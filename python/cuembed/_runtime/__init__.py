"""Waiting for the GPU, and the CPU's threads."""

import operator
from collections.abc import Callable

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Stream

# What a kernel can record for a later call to raise.
DEFERRED_ERRORS = IndexError, KeyError, ValueError, _core.TableFull
# A framework that runs our calls on threads of its own registers here a function to wait for them.
WAITS_FOR_PROGRAMS: dict[str, Callable[[], None]] = {}


def synchronize(stream: Stream | None = None) -> None:
    """Waits for the GPU, and raises an error that an earlier call recorded there.

    A GPU call does not wait, so it cannot raise for a bad index itself. Nor does a training
    program of `cuembed.jax`, on either device. Other calls on the CPU raise at once.

    Args:
        stream: The stream to wait for. By default, every stream of every device that cuembed has
            used. Each stream keeps its first error, and one is raised at a time.

    Raises:
        IndexError: An index was out of range.
        ValueError: An offset or a bag id was bad, or a `capacity` too small.
        RuntimeError: A CUDA graph is being captured.
    """
    handle = stream_handle(stream)
    if handle is not None:
        _refuse_if(_core.is_capturing(handle))
        _core.synchronize(handle)
    elif may_have_deferred_errors():
        _refuse_if(any(adapter.is_capturing() for adapter in FRAMEWORKS.adapters()))
        _core.synchronize_all()
        for wait in WAITS_FOR_PROGRAMS.values():
            wait()
        _core.xla_synchronize()


def may_have_deferred_errors() -> bool:
    return bool(_core.devices_in_use() or WAITS_FOR_PROGRAMS)


def _refuse_if(is_capturing: bool) -> None:
    if is_capturing:
        raise RuntimeError("synchronize: cannot wait while a CUDA graph is being captured")


def set_num_threads(threads: int) -> None:
    """Sets the most threads that a CPU call uses. Results do not depend on it."""
    if not 1 <= operator.index(threads) < 2**31:
        raise ValueError(f"set_num_threads: threads is {threads}, expected 1 or more")
    _core.set_num_threads(operator.index(threads))


def get_num_threads() -> int:
    """The most threads that a CPU call uses: at first `CUEMBED_NUM_THREADS`, or all cores."""
    return _core.get_num_threads()
