"""One optimizer for a model's table sets and its dense parameters."""

from typing import Any, NamedTuple

import jax

from .._optimizer import Optimizer, State
from .._table_set import find_sets, is_table_set, join_sets, split_sets
from .grads import LookupGrad


class CombinedState(NamedTuple):
    """The state of each table set, sorted by its path in the parameters, and that of Optax."""

    tables: tuple[State, ...]
    dense: Any


class Combined:
    """Updates each `TableSet` in a tree of parameters in place, and the other leaves with Optax.

    Args:
        tables: An optimizer of `cuembed.jax.optim`.
        dense: An Optax optimizer. It sees the tree with None in place of each set, so it keeps no
            state for a table, and its clipping or accumulation covers none.
    """

    __slots__ = ("_dense", "_tables")

    def __init__(self, tables: Optimizer, dense: Any) -> None:
        if not isinstance(tables, Optimizer) or not hasattr(dense, "update"):
            raise TypeError(
                f"Combined: got a {type(tables).__name__} and a {type(dense).__name__}, expected "
                "an optimizer of cuembed.jax.optim and then one of Optax"
            )
        self._tables, self._dense = tables, dense

    def init(self, params: Any) -> CombinedState:
        """The state before the first update of `params`."""
        sets, dense = split_sets(params)
        if not sets:
            raise ValueError("Combined: params holds no cuembed.jax.TableSet")
        return CombinedState(tuple(map(self._tables.init, sets)), self._dense.init(dense))

    def step(self, params: Any, state: CombinedState, grads: Any) -> tuple[Any, CombinedState]:
        """Returns the new parameters and state. Donate both, or XLA copies the tables.

        Args:
            grads: From `cuembed.jax.value_and_grad`. A set that has no gradient stays as it is.
        """
        sets, dense = split_sets(params)
        nodes, structure = jax.tree.flatten(params, is_table_set)
        pairs = list(zip(nodes, structure.flatten_up_to(grads), strict=True))
        lookups = [pairs[position][1] for _, position, _ in find_sets(params)]
        if not all(isinstance(grad, LookupGrad) for grad in lookups):
            raise TypeError(
                "step: grads holds dense gradients of the tables, expected those of "
                "cuembed.jax.value_and_grad"
            )
        stepped = [
            (own, its) if grad.t is None else self._tables.step(own, its, grad.grad_output, grad.t)
            for own, its, grad in zip(sets, state.tables, lookups, strict=True)
        ]
        dense_grads = structure.unflatten([None if is_table_set(n) else g for n, g in pairs])
        updates, dense_state = self._dense.update(dense_grads, state.dense, dense)
        dense = jax.tree.map(lambda own, change: (own + change).astype(own.dtype), dense, updates)
        new_sets, states = zip(*stepped, strict=True)
        return join_sets(params, new_sets, dense), CombinedState(states, dense_state)

    def __repr__(self) -> str:
        return f"<cuembed.jax.optim.Combined of {self._tables!r} and an Optax optimizer>"
