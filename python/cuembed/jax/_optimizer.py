"""The base class of the optimizers in `cuembed.jax.optim`, and their state."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .. import _core
from .._optim.rules import Rule, checked_seed, number
from .._types import Array, ArrayLike
from . import _calls
from ._arguments import common_type, read_floats, read_table
from ._calls import Transposed
from ._quantized import refuse_quantized
from ._table_set import TableSet
from ._xla.sharding import vary_alike

Rate: TypeAlias = SupportsFloat | Callable[[Array], Array]
"""A number, which may be traced, or a schedule: a function of the updates made so far."""


class State(NamedTuple):
    """An optimizer's state for one table or table set, which `init` makes and `step` advances.

    Attributes:
        counter: The updates made so far, as the low and the high uint32 of a 64-bit number.
        moments: The rule's float32 numbers, or None if it keeps none. A set's tables lie in it
            sorted by name, whatever the order of their declaration.
    """

    counter: Array
    moments: Array | None

    @property
    def step(self) -> Array:
        """The updates made so far, as an int32."""
        return self.counter[..., 0].astype(np.int32)


def moments_sizes(rule: Rule, tables: Sequence[Array]) -> Any:
    """`[arrays, tables]`: the floats that each table takes in each of the rule's arrays.

    The moments hold those stretches in row-major order.
    """
    layouts = [_core.state_layout(*rule, table.shape) for table in tables]
    return np.array([np.diff([*starts, floats]) for floats, (starts,) in layouts], np.int64).T


def _moments_shape(rule: Rule, tables: Sequence[Array]) -> tuple[int, ...] | None:
    """The kernels take one flat buffer. If all its arrays are per element, each is a row of it."""
    arrays, floats = rule.state_arrays(), int(moments_sizes(rule, tables).sum())
    if any(array.is_per_row for array in arrays):
        return (floats,)
    return (len(arrays), floats // len(arrays)) if arrays else None


def check_state(operation: str, rule: Rule, tables: Sequence[Array], state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"{operation}: state has type {type(state).__name__}, expected that of init"
        )
    shape = _moments_shape(rule, tables)
    found = [None if own is None else f"{own.dtype}{list(own.shape)}" for own in state]
    expected = ["uint32[2]", None if shape is None else f"float32{list(shape)}"]
    if found != expected:
        raise ValueError(
            f"{operation}: state holds {found}, but {rule.name} keeps {expected} for "
            + ("this table" if len(tables) == 1 else "these tables")
        )


def _read_tables(operation: str, given: Any) -> tuple[Array, ...]:
    is_set = isinstance(given, TableSet)
    tables = (
        tuple(given._checked(operation).values()) if is_set else (read_table(operation, given),)
    )
    refuse_quantized(operation, tables if is_set else given)
    return tables


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _repeat(values: Array, counts: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """As `jnp.repeat`, which would first make an index for every element."""
    pieces = [jnp.broadcast_to(values[i], count) for i, count in enumerate(counts)]
    return jnp.concatenate(pieces).reshape(shape)


class Optimizer:
    """The base of the optimizers in `cuembed.jax.optim`. It holds settings, and no table or state.

    An update sums the gradient of a row's duplicates first, and leaves every other row and its
    state untouched: no momentum or decay reaches it.

    Args:
        lr: The learning rate: a number, a traced scalar, or a function of `state.step` such as an
            Optax schedule.
        seed: Keys the noise of stochastic rounding, with the step, row and column.
        stochastic_rounding: Rounds 16-bit tables up or down at random, so that small updates add
            up. Otherwise they round to nearest.
    """

    __slots__ = ("_is_stochastic", "_lr", "_rule", "_seed")

    def __init__(self, rule_name: str, arguments: Mapping[str, Any], /) -> None:
        """`arguments` are those of the subclass's constructor, by name."""
        self._rule, lr = Rule.from_options(rule_name, arguments), arguments["lr"]
        self._lr = lr if callable(lr) else _read_rate(rule_name, lr)
        self._seed = checked_seed(rule_name, arguments["seed"])
        self._is_stochastic = bool(arguments["stochastic_rounding"])

    def init(self, table: Array | TableSet) -> State:
        """The state before the first update of a table or a `TableSet`."""
        tables = _read_tables("init", table)
        table = tables[0]
        is_on_one_device = not isinstance(table, jax.core.Tracer) and len(table.devices()) == 1
        put = partial(jnp.array, device=table.device if is_on_one_device else None)
        moments = None
        if shape := _moments_shape(self._rule, tables):
            values = [array.initial_value for array in self._rule.state_arrays()]
            counts = tuple(moments_sizes(self._rule, tables).sum(axis=1).tolist())
            moments = _repeat(put(np.array(values, np.float32)), counts, shape)
        return State(*vary_alike([put(np.zeros(2, np.uint32)), moments], tables))

    def step(
        self, table: Array | TableSet, state: State, grad_output: ArrayLike, t: Transposed
    ) -> tuple[Array, State]:
        """Runs backward and the update in one pass, and stores no gradient.

        It works in place inside a `jax.jit` that donates `table` and `state`. Anywhere else XLA
        copies them first. A `t` made from bad input changes no row, state or step count.

        Args:
            table: The table or the `TableSet` that was looked up.
            state: From `init`, or from the step before.
            grad_output: The gradient of the lookup's output.
            t: From that lookup, with `return_transpose=True`.

        Returns:
            The new table or set, and the new state.
        """
        tables = _read_tables("step", table)
        check_state("step", self._rule, tables, state)
        gradient = read_floats("step", "grad_output", grad_output)
        _check_transpose(tables, isinstance(table, TableSet), gradient, t)
        lr = _read_rate(self._rule.name, self._lr(state.step)) if callable(self._lr) else self._lr
        # Converted here, a Python float keeps all its digits.
        rate = _words(np.float64(lr)) if isinstance(lr, float) else _float64_words(lr)
        seed = _words(np.int64(self._seed))
        tables, state = _step(
            tables, state, gradient, t, rate, seed, *self._rule, self._is_stochastic
        )
        if isinstance(table, TableSet):
            return table._with_tables(dict(zip(table._by_name(), tables, strict=True))), state
        return tables[0], state

    def __repr__(self) -> str:
        return f"<cuembed.jax.optim.{type(self).__name__} with lr {self._lr}>"


@partial(jax.jit, static_argnums=(6, 7, 8), inline=True)
def _step(
    tables: tuple[Array, ...],
    state: State,
    gradient: Array,
    t: Transposed,
    rate: Array,
    seed: Array,
    rule: str,
    hyperparameters: tuple[float, ...],
    is_stochastic: bool,
) -> Any:
    if gradient.dtype != (dtype := common_type(tables)):
        gradient = gradient.astype(jnp.promote_types(dtype, np.float32))
    attributes = {
        "rule": rule,
        "hyperparameters": np.array(hyperparameters, np.float64),
        "is_stochastic": np.int64(is_stochastic),
    }
    arrays, tree = jax.tree.flatten((tables, state))
    return tree.unflatten(_calls.step(gradient, t, rate, seed, arrays, attributes))


def _check_transpose(tables: Sequence[Array], is_set: bool, gradient: Array, t: object) -> None:
    if not isinstance(t, Transposed):
        raise TypeError(
            f"step: t has type {type(t).__name__}, expected what cuembed.jax.embedding_bag "
            "or TableSet.forward returns with return_transpose=True"
        )
    if t._storage.shape != _calls.storage_type(t._problem).shape:
        raise ValueError("step: t holds several batches; step through them under vmap or scan")
    made_for = _describe(t._problem.table_types(), bool(t._problem.tables))
    if made_for != (given := _describe(tables, is_set)):
        raise ValueError(
            f"step: t was made for {made_for}, not {given.removeprefix('a table of shape ')}"
        )
    if gradient.shape != t._output_shape:
        raise ValueError(
            f"step: grad_output has shape {gradient.shape}, expected the lookup's {t._output_shape}"
        )


def _describe(tables: Sequence[Array], is_set: bool) -> str:
    if not is_set:
        return f"a table of shape {tables[0].shape}"
    return "a set of " + ", ".join(f"{table.dtype}{list(table.shape)}" for table in tables)


def _read_rate(rule: str, lr: Any) -> float | Array:
    if getattr(lr, "shape", ()) != ():
        raise ValueError(f"{rule}: lr has shape {lr.shape}, expected a scalar")
    return lr if isinstance(lr, jax.core.Tracer) else number(f"{rule}: lr", lr)


def _words(value: np.generic) -> Array:
    """A 64-bit number as two uint32, since JAX has 64-bit types only with jax_enable_x64."""
    return np.array([value]).view(np.uint32)


def _float64_words(value: Array) -> Array:
    """`_words` of a traced number as a float64. A subnormal float32 counts as zero, as in XLA."""
    if value.dtype == np.float64:
        return jax.lax.bitcast_convert_type(value, np.uint32)
    bits = jax.lax.bitcast_convert_type(value.astype(np.float32), np.uint32)
    sign, exponent, fraction = bits >> 31, (bits >> 23) & 0xFF, bits & 0x7FFFFF
    wide_exponent = jnp.where(exponent == 0xFF, 0x7FF, exponent + (1023 - 127))
    words = jnp.stack([fraction << 29, sign << 31 | wide_exponent << 20 | fraction >> 3])
    return jnp.where(exponent == 0, 0, words)
