"""Differentiates a model without making a gradient of the size of its tables.

The output of a table set's lookup passes through a function whose backward rule keeps the output's
gradient. That and the transpose are all that a fused update needs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..._tables.quantized import QuantizedTable
from ..._types import Array
from .._arguments import Bags, Options
from .._calls import Transposed
from .._table_set import TableSet, join_sets, split_sets

_Report = Callable[[Any, Any], None]


@dataclass(frozen=True, eq=False)
class LookupGrad:
    """The gradient of a `TableSet`, as an optimizer's `step` takes it.

    It is no pytree, so that a tree map which scales or adds gradients fails and cannot damage `t`.
    Both fields are None if the loss has no gradient for a lookup of the set.
    """

    grad_output: Array | None
    t: Transposed | None


def value_and_grad(loss: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.value_and_grad` by the first argument, with a `LookupGrad` for each `TableSet` in it.

    One lookup of each set may have a gradient, and it must not be inside a transformation within
    `loss`, such as `jit`, `vmap`, `scan` or `checkpoint`. Any other use that would give a table a
    gradient is a `ValueError`. `cuembed.jax.optim.Combined` applies the result. `loss` is called
    once.
    """

    @functools.wraps(loss)
    def differentiate(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        sets, dense = split_sets(params)
        found: list[list[LookupGrad]] = [[] for _ in sets]

        def run(dense: Any, probe: Array) -> Any:
            recording = [
                _Recorder(*each, probe).table_set for each in zip(sets, found, strict=True)
            ]
            return loss(join_sets(params, recording, dense), *args, **kwargs)

        result, (dense_grads, _) = jax.value_and_grad(run, (0, 1), has_aux=has_aux)(
            dense, jnp.zeros(())
        )
        lookups = [own.pop() if own else LookupGrad(None, None) for own in found]
        # The gradient of learned weights reads the tables. Unless an update is known to come after
        # all that may depend on that, XLA copies the tables for it.
        after = tuple(jax.tree.leaves((dense_grads, [own.grad_output for own in lookups])))
        lookups = [
            replace(own, t=replace(own.t, _after=after))
            if own.t and own.t._problem.weights_type >= 0
            else own
            for own in lookups
        ]
        return result, join_sets(params, lookups, dense_grads)

    return differentiate


def _trace_state() -> object:
    """Equal for two calls that run under the same transformations."""
    # JAX has moved this function.
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(convention="nnx")


class _Recorder:
    """Makes the lookups of a table set. Backward puts the one that has a gradient into `found`."""

    def __init__(self, given: TableSet, found: list[LookupGrad], probe: Array) -> None:
        self._given, self._found, self._probe = given, found, probe
        # The tables that the features of ordinary lookups read.
        self._read: list[str] = []
        guard = functools.partial(_refuse_tables, given._static.names, self._read)
        self._guarded = _watch(guard, probe, given._arrays, None)
        self._trace = _trace_state()
        self.table_set = given._with_tables(
            dict(zip(given.tables, self._guarded, strict=True)), self
        )

    def look_up(self, table_set: TableSet, bags: Bags, options: Options) -> Any:
        """`table_set` is the one that the loss got, or one that it made from that."""
        are_unchanged = all(a is b for a, b in zip(table_set._arrays, self._guarded, strict=True))
        # Under an inner transformation, backward would see values that cannot leave it. Such a
        # lookup is an ordinary one, whose gradient the guarded tables refuse.
        if not are_unchanged or _trace_state() != self._trace:
            self._read += _names_read(table_set, options)
            return table_set._look_up(bags, options)

        given, training = self._given, options._replace(is_training=True)
        inputs = jax.tree.leaves((given, bags.indices, bags.offsets))
        if not options.is_training and any(isinstance(a, QuantizedTable) for a in given._arrays):
            # A quantized set has no transpose, which is an error only if backward asks for one.
            out, t = given._look_up(bags, options), None
        elif options.is_training or any(isinstance(own, jax.core.Tracer) for own in inputs):
            # Only backward tells which lookup trains. JAX then drops the others' transposes.
            out, t = given._look_up(bags, training)
        else:
            # Without jit nothing is dropped, so backward makes the transpose that it needs.
            out, t = _output_alone(given, bags, training), None
        keep = functools.partial(_keep, self._found, training)
        (out,) = _watch(keep, self._probe, (out,), (given, bags, t))
        return (out, t) if options.is_training else out


@functools.partial(jax.jit, static_argnums=2)
def _output_alone(table_set: TableSet, bags: Bags, options: Options) -> Array:
    return table_set._look_up(bags, options)[0]


def _keep(found: list[LookupGrad], options: Options, grads: Sequence[Array], saved: Any) -> None:
    """`saved` is the set, the batch, and their transpose if that has been made."""
    table_set, bags, t = saved
    if found:
        _refuse(_names_read(table_set, options)[0])
    found.append(LookupGrad(grads[0], t or table_set._look_up(bags, options)[1]))


def _names_read(table_set: TableSet, options: Options) -> list[str]:
    assert options.layout is not None
    names = list(table_set._by_name())
    return [names[number] for number, _ in options.layout.features]


def _refuse_tables(names: Sequence[str], read: Sequence[str], grads: Any, _: None) -> NoReturn:
    """An ordinary lookup has a gradient even for the tables that none of its features reads."""
    moved = [name for name, grad in zip(names, grads, strict=True) if jax.tree.leaves(grad)]
    _refuse(next((name for name in read if name in moved), moved[0]))


def _refuse(name: str) -> NoReturn:
    raise ValueError(
        f"value_and_grad: table {name!r} has a gradient that one update from its set's "
        "lookup would lose. Only one lookup of a set may have a gradient, with its tables as they "
        "were given, and outside any inner jit, vmap, scan or checkpoint. Make further lookups "
        "features of that one, put jax.lax.stop_gradient around a use that is not to train, or "
        "take dense gradients from jax.value_and_grad"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watch(report: _Report, probe: Array, arrays: Sequence[Array], saved: Any) -> Sequence[Array]:
    """Returns the arrays. If any has a gradient, backward reports their gradients and `saved`.

    `probe` is differentiated, which makes JAX ask for those gradients. They also flow on, to reach
    whatever gave a lookup its weights.
    """
    return arrays


def _pass_arrays(report: _Report, probe: Any, arrays: Any, saved: Any) -> Any:
    return custom_vjp_primal_tree_values((arrays, saved))


def _pass_gradients(report: _Report, saved: Any, grads: Any) -> tuple[None, Any, None]:
    grads = jax.tree.map(lambda own: None if isinstance(own, SymbolicZero) else own, grads)
    if not jax.tree.leaves(grads):
        return None, None, None
    report(grads, saved)
    return None, grads, None


_watch.defvjp(_pass_arrays, _pass_gradients, symbolic_zeros=True)
