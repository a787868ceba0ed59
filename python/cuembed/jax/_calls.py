"""The custom calls. bindings/xla/calls.hpp is their other half."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from .. import _core
from .._types import Array
from ._arguments import Bags, Options, Problem, Tables, output_type
from ._xla.ffi import call


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["_storage", "_after"],
    meta_fields=["_problem", "_output_shape"],
)
@dataclass(frozen=True, repr=False, eq=False)
class Transposed:
    """A batch sorted by table row, for an optimizer's `step`. It is an opaque pytree.

    `embedding_bag` and `TableSet.forward` make it, with `return_transpose=True`.
    """

    _storage: Array
    _problem: Problem
    _output_shape: tuple[int, ...]
    # Arrays that must have been computed before an update starts.
    _after: tuple[Array, ...] = ()

    def __repr__(self) -> str:
        return f"<cuembed.jax.Transposed of {self._problem.nnz} indices>"


def storage_type(problem: Problem) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_core.xla_storage_bytes(problem.numbers()),), np.uint8)


def forward(tables: Tables, bags: Bags, options: Options) -> Array:
    problem = Problem.of(tables, bags, options)
    results = [output_type(tables, bags, options)]
    return call("forward", problem, [tables, bags], results, is_training=options.is_training)[0]


def forward_and_transpose(tables: Tables, bags: Bags, options: Options) -> list[Array]:
    """Returns the output and the storage of its `Transposed`."""
    problem = Problem.of(tables, bags, options)
    results = [output_type(tables, bags, options), storage_type(problem)]
    return call(
        "forward_and_transpose", problem, [tables, bags], results, is_training=options.is_training
    )


def backward(grad_output: Array, t: Transposed) -> Tables:
    grads = call("backward", t._problem, [grad_output, t._storage], t._problem.table_types())
    return tuple(grads) if t._problem.tables else grads[0]


def weights_grad(grad_output: Array, tables: Tables, bags: Bags, options: Options) -> Array:
    assert bags.weights is not None
    problem = Problem.of(tables, bags, options)
    result = jax.ShapeDtypeStruct(bags.weights.shape, bags.weights.dtype)
    operands = [grad_output, tables, bags]
    return call("weights_grad", problem, operands, [result], is_training=options.is_training)[0]


def step(
    grad_output: Array,
    t: Transposed,
    lr: Array,
    seed: Array,
    updated: Sequence[Array],
    attributes: Mapping[str, object],
) -> list[Array]:
    """`updated` is the tables, the count and, if the rule keeps any, the state."""
    operands = [grad_output, t._storage, lr, seed]
    return call("step", t._problem, operands, (), updated, attributes, after=t._after)
