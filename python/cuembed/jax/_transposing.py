"""The lookup and its transpose as a primitive, which sorts nothing if the transpose is unused.

XLA keeps a whole custom call while any of its results is used. JAX removes dead code before that,
and lets a primitive drop some of its results.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from .._types import Array
from . import _calls
from ._arguments import Bags, Options, Problem, Tables
from ._calls import Transposed

_PRIMITIVE = Primitive("cuembed_forward_and_transpose")


def forward_and_transpose(tables: Tables, bags: Bags, options: Options) -> tuple[Array, Transposed]:
    arrays, tree = jax.tree.flatten((tables, bags))
    out, storage = _PRIMITIVE.bind(*arrays, tree=tree, options=options, transposes=True)
    return out, Transposed(storage, Problem.of(tables, bags, options), out.shape)


def _run(*arrays: Array, tree: Any, options: Options, transposes: bool) -> list[Array]:
    tables, bags = tree.unflatten(arrays)
    if transposes:
        return _calls.forward_and_transpose(tables, bags, options)
    return [_calls.forward(tables, bags, options)]


def _result_types(*types: Any, **parameters: Any) -> Any:
    return jax.make_jaxpr(partial(_run, **parameters))(*types).out_avals


def _drop_unused(are_used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    # Newer releases of JAX pass another argument before the equation.
    equation = others[-1]
    if not any(are_used):
        return [False] * len(equation.invars), None
    if not are_used[-1]:
        parameters = {**equation.params, "transposes": False}
        equation = equation.replace(outvars=equation.outvars[:1], params=parameters)
    return [True] * len(equation.invars), equation


def _map(arrays: Sequence[Array], axes: Sequence[int | None], **parameters: Any) -> Any:
    """Loops over the examples, since each has a transpose of its own."""
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def run_one(own: dict[int, Array]) -> Any:
        return _PRIMITIVE.bind(*(own.get(i, array) for i, array in enumerate(arrays)), **parameters)

    results = jax.lax.map(run_one, mapped)
    return results, [0] * len(results)


_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_result_types)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run, multiple_results=True))
partial_eval.dce_rules[_PRIMITIVE] = _drop_unused
batching.primitive_batchers[_PRIMITIVE] = _map
