"""The base class of the optimizers in `cuembed.optim`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial as bind
from typing import Any, SupportsFloat, TypeAlias

import numpy as np

from .. import _core
from .._arguments import dtype_name, name_difference, stream_handle
from .._frameworks import FRAMEWORKS
from .._ops.sparse_grad import SparseGrad
from .._ops.transpose import Transposed, bound_transposed
from .._runtime.interrupts import run_to_the_end
from .._table_set import TableSet
from .._tables.base import bound_or_itself
from .._tables.cached import CachedTable, like_table
from .._tables.dynamic import DynamicTable
from .._tables.id_listing import held, write_in_pieces
from .._tables.quantized import QuantizedTable
from .._types import Array, ArrayLike, PerTable, Stream, SupportsDLPack
from .rules import Rule, StateArray, checked_seed, number

Trainable: TypeAlias = SupportsDLPack | CachedTable | DynamicTable | TableSet


class Optimizer:
    """The base of the optimizers in `cuembed.optim`, which update tables in place.

    An update sums the gradient of a row's duplicates first, and leaves every other row and its
    state untouched: no momentum or decay reaches it. State is float32. It lives with the rate and
    the step count on the tables' device, so a replayed CUDA graph advances and sees a new `lr`. On
    a GPU the constructor, which allocates them, waits once.

    Args:
        table: A writable table, or a `TableSet` of them. JAX arrays are immutable, so not those.
            The state of a `CachedTable` is kept on the host, and travels with its rows. That
            of a `DynamicTable` grows with it, and starts afresh for each new id.
        lr: The learning rate.
        seed: Keys the noise of stochastic rounding, with the step, table, row and column.
        stochastic_rounding: Rounds 16-bit tables up or down at random, so that small updates add
            up. Otherwise they round to nearest.
        stream: The CUDA stream to set the state up on; by default the framework's current one.
    """

    __slots__ = (
        "__weakref__",
        "_arrays",
        "_bound",
        "_dynamic",
        "_lr",
        "_state",
        "_stochastic_rounding",
        "_table_set",
        "_tables",
    )
    # cuembed.torch sets this, since it may update any of the tables without the others.
    _counts_each_table = False

    def __init__(self, rule_name: str, arguments: Mapping[str, Any], /) -> None:
        """`arguments` are those of the subclass's constructor, by name."""
        rule, table = Rule.from_options(rule_name, arguments), arguments["table"]
        self._lr = number(f"{rule.name}: lr", arguments["lr"])
        self._stochastic_rounding = bool(arguments["stochastic_rounding"])
        first_seed = checked_seed(rule.name, arguments["seed"])
        if isinstance(table, Mapping | list | tuple):
            raise TypeError(
                f"{rule.name}: table has type {type(table).__name__}, expected an array with "
                "__dlpack__ or, for several tables, a cuembed.TableSet"
            )
        self._table_set = table if isinstance(table, TableSet) else None
        if self._table_set:
            self._tables, bound = self._table_set.tables, self._table_set._bound
        else:
            self._tables = {"table": table}
            bound = _core.lone_table(FRAMEWORKS, rule.name, bound_or_itself(table))
        self._dynamic = {
            name: own for name, own in self._tables.items() if isinstance(own, DynamicTable)
        }
        self._arrays = arrays = rule.state_arrays()
        shapes = dict(zip(self._tables, bound.shapes, strict=True))
        host_states = []
        views: dict[str, Array] = {}
        for name, own in self._tables.items():
            if isinstance(own, DynamicTable):
                del shapes[name]
            # The bindings refuse a quantized table, which must not get state before that.
            if isinstance(own, CachedTable) and not isinstance(own.host_table, QuantizedTable):
                size, offsets = _core.state_layout(*rule, own.shape)
                # Pages of zeros take no memory until they are written.
                host_states.append(np.zeros(size, np.float32))
                floats = like_table(own.host_table, host_states[-1])
                views |= _start_state(floats, arrays, {name: shapes.pop(name)}, offsets)

        def initialize(floats: Array, rate: Array, step: Array, key: Array) -> None:
            for array, value in ((floats, 0), (rate, self._lr), (step, 0), (key, first_seed)):
                FRAMEWORKS.adapter_of(array).fill(array, value)
            views.update(_start_state(floats, arrays, shapes, _core.state_layout(*rule, bound)[1]))
            keys = [f"{name}.{array.name}" for array in arrays for name in self._tables]
            self._state = {"step": step, "seed": key, "lr": rate} | {
                k: views[k] for k in keys if k in views
            }

        self._bound = _core.optimizer(
            FRAMEWORKS,
            bound,
            rule.name,
            rule.hyperparameters,
            self._stochastic_rounding,
            self._counts_each_table,
            host_states,
            initialize,
            stream_handle(arguments["stream"]),
        )
        # The optimizers of cuembed.torch carry their state through a table's load themselves.
        for own in () if self._counts_each_table else self._dynamic.values():
            own._optimizers.add(self)

    @property
    def lr(self) -> float:
        """The learning rate. Setting it writes to the device on the current stream, with no wait.

        Set it between the replays of a CUDA graph, not while one is being captured.
        """
        return self._lr

    @lr.setter
    def lr(self, lr: SupportsFloat) -> None:
        value, array = number("lr", lr), self._state["lr"]
        write = bind(FRAMEWORKS.adapter_of(array).fill, array, value)
        _core.write_state(FRAMEWORKS, self._bound, "lr", write, False, None)
        self._lr = value

    @property
    def seed(self) -> int:
        """The seed of stochastic rounding, as given or loaded. On a GPU, reading it waits."""
        return int(self._state["seed"])

    @property
    def stochastic_rounding(self) -> bool:
        """Whether 16-bit tables round stochastically."""
        return self._stochastic_rounding

    def step(self, grad_output: ArrayLike, t: Transposed, *, stream: Stream | None = None) -> None:
        """Runs backward and the update in one pass, and stores no gradient.

        A `t` made from bad input changes no row, state or step count.

        Args:
            grad_output: The gradient of the forward's output. It is used as it is if it has the
                type of the table or `TableSet`, or is float32 where that has 16 bits; any other is
                converted first. In a set of mixed types, each table is rounded to its own.
            t: The transpose of that forward's batch.
            stream: The CUDA stream to work on; by default the framework's current one.
        """
        transposed = bound_transposed("step", t)
        _core.step(FRAMEWORKS, self._bound, None, grad_output, transposed, stream_handle(stream))

    def apply(
        self,
        grad: SparseGrad | ArrayLike | PerTable[SparseGrad | ArrayLike],
        *,
        stream: Stream | None = None,
    ) -> None:
        """Makes the same update from a stored gradient, which may have been added up or scaled.

        A `SparseGrad` made from bad input changes no row, state or step count, of any table.

        Args:
            grad: What `backward` returns: a `SparseGrad`, or a full gradient, whose rows of zeros
                count as not named. For a `TableSet`, one for each table, in a list or a dict.
            stream: The CUDA stream to work on; by default the framework's current one.
        """
        if self._dynamic:
            raise TypeError(
                "apply: a DynamicTable's rows have no fixed numbers to store a gradient by; "
                "use step"
            )
        grads = self._table_set._each("apply: grad", grad) if self._table_set else [grad]
        _core.apply(
            FRAMEWORKS, self._bound, None, list(map(stored_fields, grads)), stream_handle(stream)
        )

    def state_dict(self) -> dict[str, Array]:
        """Views of the live state, on the tables' device. Copy them to keep a moment's values.

        A `CachedTable` is flushed first. Its state is on the host, and is live only after a flush.
        The state of a `DynamicTable` is a copy, in the order of its `ids()`.

        Returns:
            `"step"` and `"seed"` (0-d int64), `"lr"` (0-d float64), and float32 arrays named
            `"<table>.<array>"`. A single table is named `"table"`.
        """
        for cache in self._caches():
            cache.flush()
        with held(self._dynamic.values()):
            copies = {
                f"{name}.{array.name}": self._read_state(name, array.name, table._listing()[1])
                for array in self._arrays
                for name, table in self._dynamic.items()
            }
        return self._state | copies

    def load_state_dict(
        self, state: Mapping[str, Array], *, partial: bool = False, stream: Stream | None = None
    ) -> None:
        """Copies a `state_dict` in place: the state, the step count, the seed and the rate.

        Its arrays may be of any framework and on any device. On a GPU this waits. Load a
        `DynamicTable` before its state, which has a row for each of its ids.

        Args:
            partial: Takes the state of an optimizer whose tables have changed since. A table that
                it lacks keeps its state, a longer one gets it in its first rows, and the state of
                other tables is ignored.
            stream: The CUDA stream to work on; by default the framework's current one.

        Raises:
            ValueError: It has other names, shapes or types. Nothing is changed.
        """
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict: state has type {type(state).__name__}, expected a dict"
            )
        state, dynamic_copies = self._without_dynamic(state, partial)
        given, targets = self._shared_with(state) if partial else (state, self._state)
        if difference := name_difference(given, targets):
            raise ValueError(f"load_state_dict: the state is a different optimizer's: {difference}")

        def write() -> None:
            sources = {key: _source(key, given[key], own) for key, own in targets.items()}
            lr = number("load_state_dict: lr", sources["lr"])
            if (step := int(sources["step"])) < 0:
                raise ValueError(f"load_state_dict: step is {step}, expected 0 or more")
            copies = [
                bind(FRAMEWORKS.adapter_of(own).assign, own, sources[key])
                for key, own in targets.items()
            ]
            run_to_the_end([*copies, *dynamic_copies, bind(setattr, self, "_lr", lr)])

        handle = stream_handle(stream)
        # The state of a cached table is written on the host, so its cache must hold none.
        for cache in self._caches():
            cache._bound.sync_host(True)
        # This waits, since the caller may free the sources as soon as it returns.
        _core.write_state(FRAMEWORKS, self._bound, "load_state_dict", write, True, handle)

    def _without_dynamic(
        self, state: Mapping[str, Any], partial: bool
    ) -> tuple[dict[str, Any], list[Callable[[], None]]]:
        """Checks the state of the dynamic tables, and returns the rest and the copies to make."""
        rest = dict(state)
        copies: list[Callable[[], None]] = []
        for name, table in self._dynamic.items():
            for array in self._arrays:
                if (given := rest.pop(key := f"{name}.{array.name}", None)) is None:
                    if partial:
                        continue
                    raise ValueError(
                        f"load_state_dict: the state is a different optimizer's: it lacks {key!r}"
                    )
                row_numbers = table._listing()[1]
                shape = array.shape_for((len(row_numbers), table.width))
                values = given if hasattr(given, "__dlpack__") else np.asarray(given)
                advice = ", with a row for each of the table's ids; load the table first"
                _check_type_and_shape(key, values, "float32", shape, advice)
                copies.append(bind(self._write_state, name, array.name, row_numbers, values))
        return rest, copies

    def _state_in(self, table: DynamicTable) -> list[tuple[str, str]]:
        """The names of the table and of each array, as `_read_state` takes them."""
        names = [name for name, own in self._dynamic.items() if own._bound is table._bound]
        return [(name, array.name) for name in names for array in self._arrays]

    def _read_state(self, table: str, array: str, row_numbers: Array) -> Array:
        """Copies some rows of one array of a dynamic table's state."""
        return self._state_copier(table, array)(row_numbers, None)

    def _write_state(self, table: str, array: str, row_numbers: Array, values: Array) -> None:
        write_in_pieces(self._state_copier(table, array), row_numbers, values)

    def _state_copier(self, table: str, array: str) -> Callable[[Array, Array | None], Array]:
        numbers = list(self._tables).index(table), [own.name for own in self._arrays].index(array)
        return bind(_core.copy_state, FRAMEWORKS, self._bound, *numbers)

    def _shared_with(self, state: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Both states without the tables that one lacks, and ours cut to the other's rows."""
        tables = {_table_of(key) for key in state} & set(self._tables) | {None}
        given = {key: array for key, array in state.items() if _table_of(key) in tables}
        own = {key: array for key, array in self._state.items() if _table_of(key) in tables}
        for key in given.keys() & own.keys():
            if (shape := np.shape(given[key])) and own[key].ndim and shape[0] < own[key].shape[0]:
                own[key] = own[key][: shape[0], ...]
        return given, own

    def _caches(self) -> list[CachedTable]:
        return [table for table in self._tables.values() if isinstance(table, CachedTable)]

    def __repr__(self) -> str:
        return f"<cuembed.optim.{type(self).__name__} with lr {self._lr}>"


def _table_of(key: object) -> str | None:
    """None for the step count, the seed and the rate."""
    table, dot, _ = str(key).rpartition(".")
    return table if dot else None


def _start_state(
    floats: Array,
    arrays: Sequence[StateArray],
    table_shapes: Mapping[str, tuple[int, int]],
    offsets: Sequence[Sequence[int]],
) -> dict[str, Array]:
    """Cuts a buffer of zeros into each table's state arrays, and writes their initial values."""
    adapter, views = FRAMEWORKS.adapter_of(floats), {}
    reshape = adapter.namespace(floats).reshape
    for (name, table_shape), starts in zip(table_shapes.items(), offsets, strict=True):
        for array, start in zip(arrays, starts, strict=True):
            shape = array.shape_for(table_shape)
            view = reshape(floats[start : start + math.prod(shape)], shape)
            if array.initial_value != 0:
                adapter.fill(view, array.initial_value)
            views[f"{name}.{array.name}"] = view
    return views


def stored_fields(grad: object) -> tuple[object, object, object, int | None]:
    """A gradient as the bindings' `apply` takes it."""
    if isinstance(grad, SparseGrad):
        return grad._values, grad._rows, grad._faulty, grad._num_rows
    return grad, None, None, None


def _check_type_and_shape(
    key: str, given: Array, dtype: str | None, shape: tuple[int, ...], advice: str = ""
) -> None:
    if (dtype_name(given.dtype), tuple(given.shape)) != (dtype, shape):
        raise ValueError(
            f"load_state_dict: {key!r} is {dtype_name(given.dtype)} of shape "
            f"{tuple(given.shape)}, expected {dtype} of shape {shape}{advice}"
        )


def _source(key: str, given: Any, own: Array) -> Array:
    """Checks `given` against `own`, and returns it in NumPy or in the framework of `own`."""
    adapter = FRAMEWORKS[type(given)][0]
    if adapter is None:
        given = np.asarray(given)
    elif adapter is not FRAMEWORKS.adapter_of(own) or not hasattr(given, "dtype"):
        given = adapter.to_numpy(given)
    _check_type_and_shape(key, given, dtype_name(own.dtype), tuple(own.shape))
    return given
