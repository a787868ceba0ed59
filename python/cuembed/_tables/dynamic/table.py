from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, SupportsIndex
from weakref import WeakSet

import numpy as np

from ... import _core
from ..._arguments import dtype_name, read_integer, stream_handle
from ..._frameworks import FRAMEWORKS
from ..._runtime.interrupts import run_to_the_end
from ..._types import Array, ArrayLike, DType, Stream
from ..base import WrappedTable
from ..counters import Counters
from ..devices import array_on, beside, device_of, framework_for, in_framework_of, on_host
from ..id_listing import held, listing_of, write_in_pieces
from ..initializers import Initializer, Uniform, read_bits
from .stored import Stored, read_stored

_STATS = (
    *("rows", "capacity", "admitted", "evicted", "removed", "rejected"),
    *("row_bytes", "state_bytes", "map_bytes", "admission_bytes"),
)
_DEFAULT_INIT = Uniform(-0.05, 0.05)


class DynamicTable(WrappedTable):
    """A table that is looked up by raw 64-bit ids, and grows a row for each new one.

    It stands for a table in `forward`, `weights_grad`, `TableSet`, the optimizers' `step`,
    `quantize`, `top_k`, `save`, `load` and the modules of `cuembed.torch`. Every 64-bit pattern is
    an id, as int64 or uint64, and no two share a row. Results come in the ids' framework.

    A training lookup, `forward(..., return_transpose=True)`, admits new ids. To any other call an
    id without a row is absent, like padding. Equal calls give equal bits, and both devices admit
    and evict the same ids.

    Args:
        width: The numbers in a row.
        dtype: float32, float16, bfloat16 or float64.
        device: `"cpu"`, or `"cuda"` or `"cuda:N"`, which need PyTorch or CuPy.
        init: What a new row is drawn from; by default `Uniform(-0.05, 0.05)`. Its numbers depend on
            `seed`, `name` and its id alone.
        seed: Any 64-bit pattern.
        name: By default, the name that its first set or collection has for it.
        admit_after: An id gets a row once this many steps have named it, from 1 to 255.
        max_rows: Sets this many rows aside, and lets new ids evict old ones. By default the table
            only grows, and never drops an id.
        evict: `"lru"` evicts the row that was named longest ago, and `"lfu"` the one that the
            fewest steps have named.
        admission_counters: How many counters of 4 bytes count the steps for `admit_after`. With
            too few, ids are admitted early. By default there are 2**22, or 4 for each of
            `max_rows` if that is more.
    """

    # The name in stored pickles, which stays when the files move.
    __module__ = "cuembed"
    __slots__ = (
        "__weakref__",
        "_bound",
        "_check_assigned",
        "_is_named",
        "_keepers",
        "_optimizers",
        "_options",
    )

    def __init__(
        self,
        width: SupportsIndex,
        *,
        dtype: DType = "float32",
        device: object = "cpu",
        init: Initializer = _DEFAULT_INIT,
        seed: SupportsIndex = 0,
        name: str | None = None,
        admit_after: SupportsIndex = 1,
        max_rows: SupportsIndex | None = None,
        evict: Literal["lru", "lfu"] = "lru",
        admission_counters: SupportsIndex | None = None,
    ) -> None:
        if not isinstance(init, Initializer):
            raise TypeError(
                f"DynamicTable: init has type {type(init).__name__}, expected one of cuembed.init"
            )
        if not isinstance(name, str | None):
            raise TypeError(f"DynamicTable: name has type {type(name).__name__}, expected a string")
        if evict not in ("lru", "lfu"):
            raise ValueError(f"DynamicTable: evict is {evict!r}, expected 'lru' or 'lfu'")
        example, device = array_on("DynamicTable", device)
        read_bits("DynamicTable: seed", seed)
        own: dict[str, Any] = {
            "width": _count("DynamicTable: width", width),
            "dtype": dtype_name(dtype) or "float32",
            "device": device,
            "init": init,
            "seed": operator.index(seed),
            "name": name,
            "admit_after": _count("DynamicTable: admit_after", admit_after),
            "max_rows": None if max_rows is None else _count("DynamicTable: max_rows", max_rows),
            "evict": evict,
            "admission_counters": admission_counters,
        }
        self._options, self._is_named = own, name is not None
        # The shard of a table sets this, to refuse ids that no lookup would bring to it.
        self._check_assigned: Callable[[ArrayLike], None] | None = None
        # A load resets all optimizer state, so these give it back. The first are the optimizers of
        # cuembed.torch, which have locks of their own, and the second those of cuembed.optim.
        self._keepers: WeakSet[Any] = WeakSet()
        self._optimizers: WeakSet[Any] = WeakSet()
        self._bound: _core.Dynamic = _core.dynamic_table(
            FRAMEWORKS,
            example,
            own["width"],
            own["dtype"],
            init._describe(),
            own["admit_after"],
            admission_counters,
            own["max_rows"],
            evict == "lfu",
        )
        self._set_initial_key()

    @property
    def width(self) -> int:
        return int(self._options["width"])

    @property
    def dtype(self) -> str:
        """The name of the rows' type, such as `"float32"`."""
        return str(self._options["dtype"])

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return str(self._options["device"])

    @property
    def init(self) -> Initializer:
        init: Initializer = self._options["init"]
        return init

    @property
    def seed(self) -> int:
        """As it was given or loaded."""
        return int(self._options["seed"])

    @property
    def name(self) -> str | None:
        name: str | None = self._options["name"]
        return name

    @property
    def admit_after(self) -> int:
        return int(self._options["admit_after"])

    @property
    def max_rows(self) -> int | None:
        rows: int | None = self._options["max_rows"]
        return rows

    @property
    def evict(self) -> str:
        return str(self._options["evict"])

    @property
    def capacity(self) -> int:
        """How many ids it can hold before it has to grow."""
        return self._bound.capacity

    def __len__(self) -> int:
        """How many ids have a row. On a GPU it waits."""
        return self.stats()["rows"]

    def __bool__(self) -> bool:
        """An empty table is still a table, and to say so needs no wait."""
        return True

    def ids(self, *, stream: Stream | None = None) -> Array:
        """All the ids that have a row, ascending as int64, on the table's device. It waits."""
        return listing_of(self._bound, stream_handle(stream)).ids + 0

    def rows(self, ids: ArrayLike, *, stream: Stream | None = None) -> Array:
        """A copy of these ids' rows, of shape `ids.shape + (width,)`.

        Raises:
            KeyError: An id has no row. On a GPU its row is zeros, and `synchronize` or the stream's
                next call raises the error.
        """
        return _core.rows_of_ids(FRAMEWORKS, self._bound, ids, stream_handle(stream))

    def assign(self, ids: ArrayLike, rows: ArrayLike, *, stream: Stream | None = None) -> None:
        """Writes these ids' rows, and admits the new ones, whatever `admit_after` says.

        Of several rows for one id, the last is kept. A known id keeps its optimizer state.

        Args:
            rows: Of shape `ids.shape + (width,)`, in any float type.

        Raises:
            MemoryError: The table could not grow. Nothing is changed.
            ValueError: The ids do not all fit in `max_rows`. Nothing is changed. On a GPU,
                `synchronize` or the stream's next call raises it. Or the table is one rank's shard,
                and an id belongs to another's.
        """
        if self._check_assigned is not None:
            # The check reads the ids on the host, so `stats` first waits for their stream.
            self.stats(stream=stream)
            self._check_assigned(ids)
        _core.assign(FRAMEWORKS, self._bound, ids, rows, stream_handle(stream))

    def remove(self, ids: ArrayLike, *, stream: Stream | None = None) -> None:
        """Frees these ids' rows for other ids. It ignores those that have none."""
        _core.remove(FRAMEWORKS, self._bound, ids, stream_handle(stream))

    def reserve(self, rows: SupportsIndex, *, stream: Stream | None = None) -> None:
        """Makes room for this many ids in all, with their optimizer state. On a GPU it waits.

        Raises:
            MemoryError: There is not enough memory. Nothing is changed.
            RuntimeError: A CUDA graph that uses the table is still alive.
        """
        _core.reserve(
            FRAMEWORKS, self._bound, _count("reserve: rows", rows, 0), stream_handle(stream)
        )

    def unpin(self, *, stream: Stream | None = None) -> None:
        """Lets the rows of the training lookups so far be evicted, as an update does.

        Call it when their update is not to come. A PyTorch optimizer's `zero_grad` does.
        """
        _core.unpin(FRAMEWORKS, self._bound, stream_handle(stream))

    def stats(self, *, stream: Stream | None = None) -> dict[str, int]:
        """Its size, its history and its memory. On a GPU it waits.

        Returns:
            `"rows"` and `"capacity"`. The ids so far that were `"admitted"`, `"evicted"` and
            `"removed"`, and those `"rejected"` for want of room, once for each lookup.
            `"row_bytes"`, `"state_bytes"` of all its optimizers, `"map_bytes"` with what eviction
            remembers, and `"admission_bytes"`.
        """
        counts = _core.dynamic_stats(FRAMEWORKS, self._bound, stream_handle(stream))[0]
        return dict(zip(_STATS, counts, strict=True))

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<cuembed.DynamicTable{name} of width {self.width}, {self.dtype}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has everything but the optimizers' state."""
        state = self._state(like=framework_for(self.dtype))
        return {"arguments": self._arguments(), "state": state}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        # torch.load's map_location moves the tensors, and the table follows them.
        device = device_of(pickled["state"]["ids"])
        DynamicTable.__init__(self, **{**pickled["arguments"], "device": device})
        self._load(pickled["state"])

    def _arguments(self) -> dict[str, Any]:
        return dict(self._options)

    def _name_if_unnamed(self, name: str) -> None:
        if not self._is_named:
            self._options["name"], self._is_named = name, True
            self._set_initial_key()

    def _set_initial_key(self) -> None:
        name = (self.name or "").encode(errors="surrogatepass")
        key = _core.initial_key(self.seed % 2**64, name)
        if key != self._bound.initial_key:
            _core.set_initial_key(FRAMEWORKS, self._bound, key)

    def _frozen(self) -> DynamicTable:
        """A handle on the same table, through which no lookup admits, counts or pins an id."""
        other = DynamicTable.__new__(DynamicTable)
        other._bound, other._options, other._is_named = self._bound.frozen(), self._options, True
        other._check_assigned, other._keepers = self._check_assigned, self._keepers
        other._optimizers = self._optimizers
        return other

    def _move_to(self, other: DynamicTable) -> None:
        """Takes the memory of `other`. A set or optimizer that has the old memory then raises."""
        self._bound.abandon()
        self._bound, self._options, self._is_named = other._bound, other._options, other._is_named
        self._optimizers = other._optimizers

    def _listing(self) -> tuple[Array, Array]:
        """The ids, ascending, and the numbers of their rows. Neither may be written to."""
        return listing_of(self._bound)[:2]

    def _read_rows(self, row_numbers: Array) -> Array:
        return _core.copy_dynamic(FRAMEWORKS, self._bound, "rows", row_numbers, None)

    def _write_rows(self, row_numbers: Array, values: Array) -> None:
        write_in_pieces(
            partial(_core.copy_dynamic, FRAMEWORKS, self._bound, "rows"), row_numbers, values
        )

    def _state(self, *, with_rows: bool = True, like: Array | None = None) -> dict[str, Array]:
        """Copies of all that a resume needs, by the names of `Stored`, in the order of `ids`."""
        with held([self]):
            bound, listing = self._bound, listing_of(self._bound)
            history = _core.dynamic_stats(FRAMEWORKS, bound, None)[1]
            counters = Counters(self.seed % 2**64, bound.initial_key, self._is_named, *history)
            state = {name: array + 0 for name, array in listing._asdict().items()}
            state["counters"] = beside(bound.example, counters.as_array())
            if self.max_rows is not None:
                state["usage"] = _core.copy_dynamic(
                    FRAMEWORKS, bound, "usage", listing.row_numbers, None
                )
            if self.admit_after > 1:
                state["admission"] = _core.copy_dynamic(FRAMEWORKS, bound, "admission", None, None)
            state = {name: in_framework_of(like, array) for name, array in state.items()}
            if with_rows:
                state = {"ids": state["ids"], "rows": self._read_rows(state["row_numbers"])} | state
            return state

    def _loader(self, state: Mapping[str, Any], but: Container[object] = ()) -> Callable[[], None]:
        """Checks a `_state` and makes room for it. The result then replaces the table's contents.

        Only "ids" is needed. An id that stays keeps its state in the `_optimizers`, apart from
        those in `but`. All other state starts afresh.
        """
        counters = self._bound.admission_counters
        stored = read_stored(state, self.width, self.dtype, self.max_rows, counters)
        self.reserve(len(stored.ids) + len(stored.free_rows))
        keeping = [own for own in self._optimizers if own not in but and own._arrays]
        writes = self._state_writes(keeping, stored)

        def load() -> None:
            with held([self]):
                run_to_the_end([partial(self._replace, stored), *writes])

        return load

    def _state_writes(self, optimizers: list[Any], stored: Stored) -> list[Callable[[], None]]:
        """Copies the state of the ids that stay. The results write it to those ids' new rows."""
        if not optimizers:
            return []
        with held([self]):
            ids, row_numbers = map(on_host, self._listing())
            _, old, new = np.intersect1d(ids, stored.ids, assume_unique=True, return_indices=True)
            sources = beside(self._bound.example, row_numbers[old])
            targets = beside(self._bound.example, stored.row_numbers[new])
            return [
                partial(own._write_state, *key, targets, own._read_state(*key, sources))
                for own in optimizers
                for key in own._state_in(self)
            ]

    @contextmanager
    def _keeping_state(self, but: Container[object] = ()) -> Iterator[None]:
        """Surrounds a load, after which the `_keepers` give each id its state back."""
        with ExitStack() as stack:
            # Each takes its lock, so all threads must go through them in one order.
            for optimizer in sorted(self._keepers, key=id):
                if optimizer not in but:
                    stack.enter_context(optimizer._keeping_state(self))
            yield

    def _load(self, state: Mapping[str, Any]) -> None:
        self._loader(state)()

    def _replace(self, stored: Stored) -> None:
        bound = self._bound
        ids, row_numbers, free_rows = (beside(bound.example, array) for array in stored[:3])
        counters = stored.counters or Counters(self.seed % 2**64, bound.initial_key, self._is_named)
        if counters.seed != self.seed % 2**64:
            self._options["seed"] = counters.seed
        self._is_named = self._is_named or bool(counters.is_named)
        _core.set_initial_key(FRAMEWORKS, bound, counters.initial_key)
        _core.restore(FRAMEWORKS, bound, ids, row_numbers, free_rows, counters.history())
        if stored.rows is not None:
            self._write_rows(row_numbers, stored.rows)
        for name, numbers, values in (
            ("usage", row_numbers, stored.usage),
            ("admission", None, stored.admission),
        ):
            # Their times mean nothing without the clock that they were read from.
            if values is not None and stored.counters is not None:
                _core.copy_dynamic(FRAMEWORKS, bound, name, numbers, beside(bound.example, values))


def _count(what: str, value: Any, least: int = 1) -> int:
    if not least <= (number := read_integer(what, value)) < 2**31:
        raise ValueError(f"{what} is {number}, expected {least} or more and below 2^31")
    return number
