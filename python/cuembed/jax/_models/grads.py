"""Differentiates a model without making a gradient of the size of its tables.

The lookup of a table set gets zeros added to its output, and the loss is differentiated by those.
That gives the output's gradient, which with the transpose is all that a fused update needs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ..._types import Array
from .._arguments import Bags, Options
from .._calls import Transposed
from .._table_set import TableSet, join_sets, split_sets
from .._xla.sharding import vary, varying_axes


@dataclass(frozen=True, eq=False)
class LookupGrad:
    """The gradient of a `TableSet`, as an optimizer's `step` takes it.

    It is no pytree, so that a tree map which scales or adds gradients fails and cannot damage `t`.
    Both fields are None if the set was not looked up.
    """

    grad_output: Array | None
    t: Transposed | None


def value_and_grad(loss: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.value_and_grad` by the first argument, with a `LookupGrad` for each `TableSet` in it.

    `loss` may look each set up once, and not inside a transformation of its own, such as `jit`,
    `vmap`, `scan` or `checkpoint`. Any other use that would give a table a gradient is a
    `ValueError`. `cuembed.jax.optim.Combined` applies the result.
    """

    @functools.wraps(loss)
    def differentiate(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        sets, dense = split_sets(params)

        recorders: list[_Recorder] = []

        def run(dense: Any, zeros: Sequence[Array | None], probe: Array) -> Any:
            recorders[:] = [_Recorder(*pair, probe) for pair in zip(sets, zeros, strict=True)]
            recording = join_sets(params, [each.table_set for each in recorders], dense)
            result = loss(recording, *args, **kwargs)
            value, aux = result if has_aux else (result, None)
            return value, (aux, [each.t for each in recorders])

        # A first trace, which runs nothing, finds the types of the lookups' outputs.
        probe = jnp.zeros(())
        jax.eval_shape(run, dense, [None] * len(sets), probe)
        zeros = [each.new_zeros() for each in recorders]
        (value, (aux, transposes)), grads = jax.value_and_grad(run, (0, 1, 2), has_aux=True)(
            dense, zeros, probe
        )
        recorders.clear()
        dense_grads, output_grads, _ = grads
        # The gradient of learned weights reads the tables. Unless an update is known to come after
        # all that may depend on that, XLA copies the tables for it.
        after = tuple(jax.tree.leaves((dense_grads, output_grads)))
        lookups = [
            LookupGrad(grad, replace(t, _after=after) if t and t._problem.weights_type >= 0 else t)
            for grad, t in zip(output_grads, transposes, strict=True)
        ]
        return ((value, aux) if has_aux else value), join_sets(params, lookups, dense_grads)

    return differentiate


def _trace_state() -> object:
    """Equal for two calls that run under the same transformations."""
    # JAX has moved this function.
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(convention="nnx")


class _Recorder:
    """Makes the one lookup of a table set whose gradient is sparse, and keeps its transpose."""

    def __init__(self, given: TableSet, zeros: Array | None, probe: Array) -> None:
        self._given, self._zeros = given, zeros
        self._guarded = _guard(given._static.names, probe, given._arrays)
        self._trace = _trace_state()
        self.table_set = given._with_tables(
            dict(zip(given.tables, self._guarded, strict=True)), self
        )
        # The output's shape, its type, and the mesh axes along which it varies.
        self._output_type: tuple[Any, Any, frozenset[Any]] | None = None
        self.t: Transposed | None = None

    def can_record(self, arrays: Sequence[Array]) -> bool:
        """Any other lookup is an ordinary one, whose gradient meets the guard."""
        are_unchanged = all(a is b for a, b in zip(arrays, self._guarded, strict=True))
        return self.t is None and are_unchanged and _trace_state() == self._trace

    def look_up(self, bags: Bags, options: Options) -> Array:
        out, self.t = self._given._look_up(bags, options._replace(is_training=True))
        self._output_type = out.shape, out.dtype, varying_axes(out)
        return out if self._zeros is None else out + self._zeros

    def new_zeros(self) -> Array | None:
        """Under `shard_map` they vary as the output does, or JAX would sum their gradient."""
        if self._output_type is None:
            return None
        shape, dtype, axes = self._output_type
        return vary(jnp.zeros(shape, dtype), axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guard(names: tuple[str, ...], probe: Array, tables: tuple[Array, ...]) -> tuple[Array, ...]:
    """Returns the tables, and refuses a gradient for them. `probe` makes JAX ask for one."""
    return tables


def _pass_tables(names: tuple[str, ...], probe: Any, tables: Any) -> tuple[Any, None]:
    return tuple(table.value for table in tables), None


def _refuse_gradients(names: tuple[str, ...], _: None, grads: Sequence[Any]) -> tuple[None, None]:
    for name, grad in zip(names, grads, strict=True):
        if not isinstance(grad, SymbolicZero):
            raise ValueError(
                f"value_and_grad: table {name!r} has a gradient that one update from its set's "
                "lookup would lose. The loss may look a set up once, with its tables as they were "
                "given, and outside any inner jit, vmap, scan or checkpoint. Make further lookups "
                "features of that one, put jax.lax.stop_gradient around a use that is not to "
                "train, or take dense gradients from jax.value_and_grad"
            )
    return None, None


_guard.defvjp(_pass_tables, _refuse_gradients, symbolic_zeros=True)
