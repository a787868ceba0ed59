"""JAX's tables and optimizers, as `cuembed.save` and `cuembed.load` see them.

JAX's arrays are immutable, so a load goes into NumPy arrays, which then go to the device.
"""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from .._checkpoint.arrays import Block, BlockArray, Buffer, JaxArray
from .._checkpoint.subject import Counters, Subject, Trained
from .._frameworks import load_adapter
from .._types import Array
from ._models.combined import Combined, CombinedState
from ._optimizer import Optimizer, State, check_state, moments_sizes
from ._table_set import find_sets, is_table_set, join_sets, split_sets

_log = logging.getLogger("cuembed")


def subject_of(tables: Any, optimizer: Any, state: object) -> Subject | None:
    try:
        has_sets = any(map(is_table_set, jax.tree.leaves(tables, is_table_set)))
    except (TypeError, ValueError):
        # A dict whose keys cannot be sorted is no pytree.
        has_sets = False
    if has_sets or isinstance(optimizer, Optimizer | Combined):
        return _JaxSubject(tables, optimizer, state)
    return None


class _JaxSubject(Subject):
    def __init__(self, tables: Any, optimizer: Any, state: object) -> None:
        self._tree, self._state, self.optimizer, self.aliases = tables, state, optimizer, {}
        self._sets, self._rest = split_sets(tables)
        if not self._sets and isinstance(tables, Mapping | list | tuple):
            raise TypeError(
                f"table_or_tables is a {type(tables).__name__} without a cuembed.jax.TableSet, but "
                "the state of a JAX optimizer belongs to one table or to such sets"
            )
        # The tables that share a state, by their names in the file.
        self._groups = _named_sets(tables) if self._sets else [{"table": tables}]
        self._join_groups()
        self._own, self._states = self._read_state(optimizer, state)

    def _join_groups(self) -> None:
        self.tables = {name: table for group in self._groups for name, table in group.items()}
        if len(self.tables) != sum(map(len, self._groups)):
            raise ValueError("two tables have the same path in the tree, and so the same name")

    def _read_state(self, optimizer: Any, state: Any) -> tuple[Any, list[State]]:
        if optimizer is None and state is None:
            return None, []
        if isinstance(optimizer, Combined) and isinstance(state, CombinedState):
            own, states = optimizer._tables, list(state.tables)
        elif isinstance(optimizer, Optimizer) and isinstance(state, State):
            own, states = optimizer, [state]
        else:
            raise TypeError(
                f"optimizer has type {type(optimizer).__name__} and state {type(state).__name__}, "
                "expected an optimizer of cuembed.jax.optim, with state= from its init or step"
            )
        if len(states) != len(self._groups):
            raise ValueError(f"state is for {len(states)} table sets, not {len(self._groups)}")
        for group, each in zip(self._groups, states, strict=True):
            check_state("optimizer", own._rule, list(group.values()), each)
        return own, states

    def prepare_to_load(self, partial: bool) -> None:
        def on_host(like: Any) -> Array:
            host = _aligned_zeros(like)
            if partial and isinstance(like, jax.ShapeDtypeStruct):
                raise TypeError("a partial load keeps some values, so it needs arrays, not shapes")
            if partial:
                host[...] = like
            return host

        self._likes = self._groups, self._states
        # Each table is mapped by itself, since JAX would sort a dict. A quantized one is a tree.
        self._groups = [
            {name: jax.tree.map(on_host, own) for name, own in group.items()}
            for group in self._groups
        ]
        self._states = jax.tree.map(on_host, self._states)
        self._join_groups()

    def trained(self) -> list[Trained]:
        found, kinds = [], self._own._rule.state_arrays()
        for owner, (group, state) in enumerate(zip(self._groups, self._states, strict=True)):
            sizes = moments_sizes(self._own._rule, list(group.values()))
            starts = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
            counters = partial(_read, state, self._own._seed), partial(self._write, group, state)
            for number, (name, table) in enumerate(group.items()):
                arrays = {
                    kind.name: _window(state.moments, int(start), kind.shape_for(table.shape))
                    for kind, start in zip(kinds, starts[:, number], strict=True)
                }
                found.append(Trained(name, None, arrays, owner, *counters))
        return found

    def _write(self, group: Mapping[str, Array], state: State, counters: Counters) -> None:
        """The seed is a setting of the optimizer, which a compiled step may already hold."""
        state.counter.view(np.int64)[0] = counters.step
        rounds = self._own._is_stochastic and any(own.itemsize == 2 for own in group.values())
        if rounds and counters.seed != self._own._seed:
            _log.warning(
                "cuembed.load: the optimizer's seed is %d, so it will not round as the saved run "
                "did; for that, make it with seed=%d",
                self._own._seed,
                counters.seed,
            )

    def rate(self) -> float:
        lr = self._own._lr
        return float(lr(self._states[0].step) if callable(lr) else lr)

    def loaded(self) -> tuple[Any, ...]:
        like_groups, like_states = self._likes
        groups = [
            [jax.tree.map(_put, group[name], like) for name, like in likes.items()]
            for group, likes in zip(self._groups, like_groups, strict=True)
        ]
        states = jax.tree.map(_put, self._states, like_states)
        if isinstance(self._state, CombinedState):
            state: Any = self._state._replace(tables=tuple(states))
        else:
            state = states[0] if states else None
        if not self._sets:
            return groups[0][0], state
        sets = [
            own._with_tables(dict(zip(own._by_name(), group, strict=True)))
            for own, group in zip(self._sets, groups, strict=True)
        ]
        return join_sets(self._tree, sets, self._rest), state


def _named_sets(tree: Any) -> list[dict[str, Array]]:
    """A table's name starts with its set's path in the tree."""
    return [
        {".".join([*path, name]): table for name, table in own._by_name().items()}
        for path, _, own in find_sets(tree)
    ]


def _aligned_zeros(like: Any) -> Array:
    """On the CPU, JAX takes an array over without a copy if it is aligned to 64 bytes."""
    size = math.prod(like.shape) * like.dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(like.dtype).reshape(like.shape)


def _put(host: Array, like: Any) -> Array:
    # An array that was not committed to its device must stay so, or `jit` would compile again.
    is_placed = getattr(like, "committed", True)
    return jax.device_put(host, getattr(like, "sharding", None) if is_placed else None)


def _read(state: State, seed: int) -> Counters:
    return Counters(int(np.array(state.counter).view(np.int64)[0]), seed)


def _window(moments: Any, start: int, shape: tuple[int, ...]) -> Array:
    if isinstance(moments, np.ndarray):
        return moments.reshape(-1)[start : start + math.prod(shape)].reshape(shape)
    return _Window(moments, start, shape)


class _Window(JaxArray):
    """One table's stretch of the moments. A slice of them would be a copy of all of it."""

    def __init__(self, moments: Array, start: int, shape: tuple[int, ...]) -> None:
        BlockArray.__init__(self, moments, load_adapter("jax"))
        self._start, self.shape, self.nbytes = start, shape, math.prod(shape) * self.itemsize

    def read(self, block: Block, buffer: Buffer) -> None:
        first = self._start + self.start_of(block) // self.itemsize
        starts = [int(index) for index in np.unravel_index(first, self.array.shape)]
        sizes = [*[1] * (self.array.ndim - 1), buffer.size]
        # Static bounds compile a program for each block, but dynamic ones may have only 32 bits.
        if self.array.shape[-1] < 2**31:
            piece = jax.lax.dynamic_slice(self.array, starts, sizes)
        else:
            piece = jax.lax.slice(self.array, starts, np.add(starts, sizes).tolist())
        buffer[...] = np.asarray(piece).view(buffer.dtype).reshape(buffer.shape)
