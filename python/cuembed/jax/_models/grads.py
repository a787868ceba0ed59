"""Differentiates a model without making a gradient of the size of its tables.

The lookup of a table set gets zeros added to its output, and the loss is differentiated by those.
That gives the output's gradient, which with the transpose is all that a fused update needs.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..._types import Array
from .._arguments import Bags, Options
from .._calls import Transposed
from .._table_set import TableSet, join_sets, split_sets
from .._xla.sharding import vary, varying_axes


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
    gradient is a `ValueError`. `cuembed.jax.optim.Combined` applies the result.
    """

    @functools.wraps(loss)
    def differentiate(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        sets, dense = split_sets(params)

        def run(dense: Any, recorders: Sequence[_Recorder]) -> tuple[Any, Any]:
            recording = join_sets(params, [each.table_set for each in recorders], dense)
            result = loss(recording, *args, **kwargs)
            return result if has_aux else (result, None)

        # A first trace, which runs nothing, finds the lookups that have a gradient.
        trained: list[dict[int, _OutputType]] = [{} for _ in sets]

        def survey(probe: Array, dense: Any) -> Array:
            recorders = [_Survey(*pair, probe) for pair in zip(sets, trained, strict=True)]
            return run(dense, recorders)[0]

        def train(dense: Any, zeros: Sequence[dict[int, Array]], probe: Array) -> Any:
            recorders = [_Training(*pair, probe) for pair in zip(sets, zeros, strict=True)]
            value, aux = run(dense, recorders)
            return value, (aux, [each.t for each in recorders])

        probe = jnp.zeros(())
        jax.eval_shape(jax.grad(survey), probe, dense)
        zeros = [{number: kind.zeros() for number, kind in own.items()} for own in trained]
        (value, (aux, transposes)), grads = jax.value_and_grad(train, (0, 1, 2), has_aux=True)(
            dense, zeros, probe
        )
        dense_grads, output_grads, _ = grads
        # The gradient of learned weights reads the tables. Unless an update is known to come after
        # all that may depend on that, XLA copies the tables for it.
        after = tuple(jax.tree.leaves((dense_grads, output_grads)))
        lookups = [
            LookupGrad(
                next(iter(own.values()), None),
                replace(t, _after=after) if t and t._problem.weights_type >= 0 else t,
            )
            for own, t in zip(output_grads, transposes, strict=True)
        ]
        return ((value, aux) if has_aux else value), join_sets(params, lookups, dense_grads)

    return differentiate


def _trace_state() -> object:
    """Equal for two calls that run under the same transformations."""
    # JAX has moved this function.
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(convention="nnx")


class _OutputType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    # The mesh axes along which the output varies.
    axes: frozenset[Any]

    def zeros(self) -> Array:
        """Under `shard_map` they vary as the output does, or JAX would sum their gradient."""
        return vary(jnp.zeros(self.shape, self.dtype), self.axes)


class _Recorder:
    """Makes the lookups of a table set that could train it, and numbers them as they come."""

    def __init__(self, given: TableSet, probe: Array) -> None:
        self._given, self._probe, self._numbers = given, probe, itertools.count()
        self._guarded = _watch(
            functools.partial(_refuse, given._static.names), probe, given._arrays
        )
        self._trace = _trace_state()
        self.table_set = given._with_tables(
            dict(zip(given.tables, self._guarded, strict=True)), self
        )

    def can_record(self, arrays: Sequence[Array]) -> bool:
        """Any other lookup is an ordinary one, whose gradient the guarded tables refuse."""
        are_unchanged = all(a is b for a, b in zip(arrays, self._guarded, strict=True))
        return are_unchanged and _trace_state() == self._trace

    def look_up(self, bags: Bags, options: Options) -> Array:
        raise NotImplementedError


class _Survey(_Recorder):
    """Puts the number and the type of the one lookup that has a gradient into `trained`."""

    def __init__(self, given: TableSet, trained: dict[int, _OutputType], probe: Array) -> None:
        super().__init__(given, probe)
        self._trained = trained

    def look_up(self, bags: Bags, options: Options) -> Array:
        out, number = self._given._look_up(bags, options), next(self._numbers)
        kind = _OutputType(out.shape, out.dtype, varying_axes(out))

        def note(position: int) -> None:
            self._trained[number] = kind
            if len(self._trained) > 1:
                _refuse(self._given._static.names, position)

        return _watch(note, self._probe, (out,))[0]


class _Training(_Recorder):
    """Adds zeros to the output of the lookup whose number `zeros` has, and keeps its transpose."""

    def __init__(self, given: TableSet, zeros: dict[int, Array], probe: Array) -> None:
        super().__init__(given, probe)
        self._zeros = zeros
        self.t: Transposed | None = None

    def look_up(self, bags: Bags, options: Options) -> Array:
        if (number := next(self._numbers)) in self._zeros:
            out, self.t = self._given._look_up(bags, options._replace(is_training=True))
            return out + self._zeros[number]
        # A lookup in the guarded tables would sort its batch for a gradient. The output is guarded
        # instead, in case the loss does not repeat its first trace.
        refuse = functools.partial(_refuse, self._given._static.names)
        return _watch(refuse, self._probe, (self._given._look_up(bags, options),))[0]


def _refuse(names: Sequence[str], position: int) -> NoReturn:
    raise ValueError(
        f"value_and_grad: table {names[position]!r} has a gradient that one update from its set's "
        "lookup would lose. Only one lookup of a set may have a gradient, with its tables as they "
        "were given, and outside any inner jit, vmap, scan or checkpoint. Make further lookups "
        "features of that one, put jax.lax.stop_gradient around a use that is not to train, or "
        "take dense gradients from jax.value_and_grad"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watch(report: Callable[[int], None], probe: Array, arrays: Sequence[Array]) -> Sequence[Array]:
    """Returns the arrays. As JAX traces backward, it reports the position of each with a gradient.

    `probe` is differentiated, which makes JAX ask for those gradients. They go no further.
    """
    return arrays


def _pass_arrays(report: Callable[[int], None], probe: Any, arrays: Any) -> tuple[Any, None]:
    return custom_vjp_primal_tree_values(arrays), None


def _report_gradients(report: Callable[[int], None], _: None, grads: Any) -> tuple[None, None]:
    for position, grad in enumerate(grads):
        if not all(isinstance(own, SymbolicZero) for own in jax.tree.leaves(grad)):
            report(position)
    return None, None


_watch.defvjp(_pass_arrays, _report_gradients, symbolic_zeros=True)
