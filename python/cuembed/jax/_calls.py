"""The custom calls. bindings/xla/calls.hpp is their other half."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from .. import _core
from .._types import Array
from ._arguments import Bags, Options, Problem
from ._ffi import call


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["_storage"],
    meta_fields=["_problem", "_output_shape"],
)
@dataclass(frozen=True, repr=False, eq=False)
class Transposed:
    """A batch sorted by table row, for an optimizer's `step`. It is an opaque pytree.

    `embedding_bag(..., return_transpose=True)` makes it.
    """

    _storage: Array
    _problem: Problem
    _output_shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<cuembed.jax.Transposed of {self._problem.nnz} indices>"


def storage_type(problem: Problem) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_core.xla_storage_bytes(problem._asdict()),), np.uint8)


def _output_type(table: Array, bags: Bags, options: Options) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*bags.leading_shape(options.mode), table.shape[1]), table.dtype)


def forward(table: Array, bags: Bags, options: Options) -> Array:
    problem = Problem.of(table, bags, options)
    results = [_output_type(table, bags, options)]
    return call("forward", problem, [table, *bags], results, is_training=options.is_training)[0]


def forward_and_transpose(table: Array, bags: Bags, options: Options) -> tuple[Array, Transposed]:
    problem = Problem.of(table, bags, options)
    results = [_output_type(table, bags, options), storage_type(problem)]
    out, storage = call(
        "forward_and_transpose", problem, [table, *bags], results, is_training=options.is_training
    )
    return out, Transposed(storage, problem, out.shape)


def backward(grad_output: Array, t: Transposed) -> Array:
    result = jax.ShapeDtypeStruct((t._problem.rows, t._problem.width), grad_output.dtype)
    return call("backward", t._problem, [grad_output, t._storage], [result])[0]


def weights_grad(grad_output: Array, table: Array, bags: Bags, options: Options) -> Array:
    assert bags.weights is not None
    problem = Problem.of(table, bags, options)
    result = jax.ShapeDtypeStruct(bags.weights.shape, bags.weights.dtype)
    return call(
        "weights_grad",
        problem,
        [grad_output, table, *bags],
        [result],
        is_training=options.is_training,
    )[0]


def step(
    grad_output: Array,
    t: Transposed,
    lr: Array,
    seed: Array,
    updated: Sequence[Array],
    attributes: Mapping[str, object],
) -> list[Array]:
    """`updated` is the table, the count and, if the rule keeps any, the state."""
    return call("step", t._problem, [grad_output, t._storage, lr, seed], (), updated, attributes)
