"""A dynamic table's ids in ascending order, which is the order of all that is stored of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .. import _core
from .._frameworks import FRAMEWORKS
from .._types import Array
from .base import bound_or_itself
from .counters import Counters
from .devices import beside, on_host

_PIECE_NUMBERS = 1 << 24


class Listing(NamedTuple):
    """Arrays of int64 on the table's device. They are shared, so they must not be written to."""

    ids: Array
    row_numbers: Array
    # The stack of rows that were freed, from its bottom.
    free_rows: Array


def listing_of(bound: _core.Dynamic, stream: int | None = None) -> Listing:
    """It waits for the GPU, unless the table's ids cannot have changed since the last call."""
    with _core.HeldTables(bound):
        if (known := bound.listing) is not None:
            return Listing(*known)
        ids, rows, free = (
            beside(bound.example, np.frombuffer(own, np.int64))
            for own in _core.list_ids(FRAMEWORKS, bound, stream)
        )
        order = FRAMEWORKS.adapter_of(ids).namespace(ids).argsort(ids)
        bound.listing = listing = Listing(ids[order], rows[order], free)
        return listing


def held(tables: Iterable[object]) -> _core.HeldTables:
    """A context in which other threads wait for the dynamic ones among these tables.

    A listing is only good while no one admits or evicts an id. Take it after any optimizer's lock.
    """
    bounds = map(bound_or_itself, tables)
    return _core.HeldTables(*(own for own in bounds if isinstance(own, _core.Dynamic)))


def pieces(rows: int, width: int) -> Iterator[slice]:
    """Cuts many rows into ranges that are small enough to be copied one at a time."""
    step = max(_PIECE_NUMBERS // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def write_in_pieces(
    write: Callable[[Array, Array], object], row_numbers: Array, values: Array
) -> None:
    """`values` may be on another device, from which only a piece is copied at a time."""
    width = values.shape[1] if len(values.shape) > 1 else 1
    for piece in pieces(len(row_numbers), width):
        write(row_numbers[piece], beside(row_numbers, values[piece]))


def map_of_ids(ids: Array, example: Array, rows: int) -> tuple[Array, _core.Dynamic]:
    """The ids on the device of `example`, and a map from each to its index among them."""
    signed = FRAMEWORKS.as_signed(ids)
    host = on_host(signed)
    if host.shape != (rows,) or host.dtype != np.int64:
        raise ValueError(
            f"QuantizedTable: ids is {host.dtype} of shape {host.shape}, expected int64 of "
            f"shape {(rows,)}"
        )
    if not np.all(host[1:] > host[:-1]):
        raise ValueError("QuantizedTable: ids must be distinct, and ascending as int64")
    placed = beside(example, signed if hasattr(signed, "__dlpack__") else host)
    id_map = _core.dynamic_table(FRAMEWORKS, example, 0, None, (0, 0, 0), 1, None, None, False)
    _core.reserve(FRAMEWORKS, id_map, rows, None)
    numbers = beside(example, np.arange(rows, dtype=np.int64))
    no_history = Counters(seed=0, initial_key=0, is_named=False).history()
    _core.restore(FRAMEWORKS, id_map, placed, numbers, [], no_history)
    return placed, id_map
