"""Whether a bad index fails its program, and how `cuembed.synchronize()` waits for programs.

A program that fails loses the arrays that were donated to it. So one that has such an array defers
its errors, as the GPU's always do; see bindings/xla/deferred.hpp.
"""

import atexit
import os
import threading
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..._runtime import WAITS_FOR_PROGRAMS
from ..._types import Array

_process = os.getpid()
_DONATES = Primitive("cuembed_program_donates")
# How JAX marks a donated argument of the program that it lowers.
_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


def program_donates() -> Array:
    """Whether the program is donated an array, which is known once the outermost `jit` lowers."""
    return _DONATES.bind()


def _lower(context: Any) -> list[Any]:
    marks = [
        str(function.attributes["arg_attrs"]) if "arg_attrs" in function.attributes else ""
        for function in context.module_context.module.body.operations
        if "sym_name" in function.attributes and function.attributes["sym_name"].value == "main"
    ]
    # If `main` is not found, assume donation: deferring the error cannot lose the table.
    donates = not marks or any(mark in marks[0] for mark in _DONATION_MARKS)
    return [mlir.ir_constant(np.array(donates))]


_DONATES.def_impl(lambda: np.array(False))
_DONATES.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_DONATES, _lower)


def watch_programs() -> None:
    """Makes `cuembed.synchronize()` wait for JAX from now on."""
    WAITS_FOR_PROGRAMS["jax"] = _wait_for_programs


def _wait_for_programs() -> None:
    """JAX has no call that waits for all its work, but a program that matters has a live result."""
    # A callback runs on a thread of XLA's, and would wait for its own program.
    if threading.current_thread().name.startswith("Dummy-"):
        return
    for platform in {"cpu", jax.default_backend()}:
        # A platform may be turned off, and a failed program raises where its result is used.
        with suppress(RuntimeError):
            for array in jax.live_arrays(platform):
                with suppress(RuntimeError, ValueError):
                    array.block_until_ready()


@atexit.register
def _wait_for_the_last_time() -> None:
    """Waits before JAX shuts down, since a later wait would start its back ends again."""
    if WAITS_FOR_PROGRAMS.get("jax") and os.getpid() == _process:
        _wait_for_programs()
        WAITS_FOR_PROGRAMS["jax"] = lambda: None
