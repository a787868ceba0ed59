"""The lookup with its reverse-mode derivative."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._types import Array
from . import _calls, _transposing
from ._arguments import LOOKUP, Bags, Options, Tables
from ._calls import Transposed
from ._quantized import refuse_quantized

_Result = tuple[Array, Transposed | None]
# What the table's gradient needs, and what the weights' does. Each is None if that is not wanted.
_Saved = tuple[Transposed | None, tuple[Tables, Bags] | None]


def _check_trainable(options: Options, table: Tables) -> None:
    refuse_quantized(LOOKUP if options.layout is None else "forward", table)


def _run(options: Options, transposes: bool, table: Tables, bags: Bags) -> _Result:
    if transposes:
        _check_trainable(options, table)
        return _transposing.forward_and_transpose(table, bags, options)
    return _calls.forward(table, bags, options), None


def _look_up(options: Options, table: Tables, bags: Bags) -> _Result:
    return _run(options, options.is_training, table, bags)


def _look_up_and_save(options: Options, table: Any, bags: Any) -> tuple[_Result, _Saved]:
    weights_move = bags.weights is not None and bags.weights.perturbed
    tables_move = any(each.perturbed for each in jax.tree.leaves(table))
    inputs = custom_vjp_primal_tree_values((table, bags))
    if weights_move:
        _check_trainable(options, inputs[0])
    out, t = _run(options, options.is_training or tables_move, *inputs)
    saved = (t if tables_move else None, inputs if weights_move else None)
    return (out, t if options.is_training else None), saved


def _pull_back(
    options: Options, saved: _Saved, gradients: tuple[Array, Any]
) -> tuple[Tables | None, Bags | None]:
    (t, inputs), (grad_output, _) = saved, gradients
    if isinstance(grad_output, SymbolicZero):
        return None, None
    table_grad = None if t is None else _calls.backward(grad_output, t)
    if inputs is None:
        return table_grad, None
    return table_grad, Bags(None, None, _calls.weights_grad(grad_output, *inputs, options))


look_up = jax.custom_vjp(_look_up, nondiff_argnums=(0,))
look_up.defvjp(_look_up_and_save, _pull_back, symbolic_zeros=True)
