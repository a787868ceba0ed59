"""Registers the handlers of bindings/xla with XLA, and calls them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ... import _core
from ..._types import Array
from .._arguments import Problem, float_code
from .faults import program_donates, watch_programs
from .sharding import refuse_split, vary_alike

_CALLS = _core.xla_calls()


def _installed_version() -> list[int]:
    """The version of XLA's FFI, which jaxlib states only in its header."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    defined = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) +(\d+)", header))
    return [int(defined["MAJOR"]), int(defined["MINOR"])]


def _register() -> None:
    _core.xla_set_ffi_version(*_installed_version())
    for name, (on_cpu, on_gpu, _) in _CALLS.items():
        jax.ffi.register_ffi_target(f"cuembed_{name}", on_cpu, platform="cpu")
        jax.ffi.register_ffi_target(f"cuembed_{name}", on_gpu, platform="CUDA")


_register()


def call(
    name: str,
    problem: Problem,
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct] = (),
    updated: Sequence[Array] = (),
    attributes: Mapping[str, object] | None = None,
    is_training: bool = True,
    after: Sequence[Array] = (),
) -> list[Array]:
    """Returns the `results`, then the new values of the `updated` arrays, which XLA aliases.

    The operands are the leaves of `operands`. The call waits for `after`, but does not read it.
    A bad entry fails the program only if the call is not `is_training`, and nothing is donated.
    """
    watch_programs()
    numbers = problem.numbers()
    given = jax.tree.leaves(operands)
    refuse_split([*given, *updated])
    # XLA gives a call no scratch memory, so the scratch is its first result. Its size depends on
    # the first operand's type only where that is a gradient, and not packed rows.
    first_type = 0 if given[0].dtype == np.uint8 else float_code(given[0].dtype)
    scratch_bytes = _CALLS[name][2](numbers, first_type)
    shapes = [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8), *results]
    custom_call = jax.ffi.ffi_call(
        f"cuembed_{name}",
        [*shapes, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated)],
        input_output_aliases={len(given) + i: len(shapes) + i for i in range(len(updated))},
        vmap_method="sequential",
    )
    # The call of a lone table has no attribute for these.
    lists = {key: np.array(numbers.pop(key), np.int64) for key in ("tables", "features")}
    attributes = {**(lists if problem.tables else {}), **(attributes or {})}
    numbers["is_blocking"] = os.environ.get("CUEMBED_BLOCKING", "") not in ("", "0")

    def run(defers: bool) -> list[Array]:
        integers = {key: np.int64(value) for key, value in (numbers | {"defers": defers}).items()}
        _, *outputs = custom_call(*given, *updated, *after, **integers, **attributes)
        return vary_alike(outputs, [*given, *updated])

    if is_training:
        return run(True)
    # XLA drops the branch that is not taken.
    outputs: list[Array] = jax.lax.cond(program_donates(), lambda: run(True), lambda: run(False))
    return outputs
