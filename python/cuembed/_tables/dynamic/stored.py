"""Checks what was stored of a dynamic table, before anything is loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._arguments import dtype_name
from ..._frameworks import FRAMEWORKS
from ..._types import Array
from ..counters import Counters
from ..devices import on_host

Integers = NDArray[np.int64]
# The most that `RowUsage::uses` counts.
_MOST_USES = 4095


class Stored(NamedTuple):
    ids: Integers
    row_numbers: Integers
    free_rows: Integers
    # Each of the rest is None if it was not stored, or if the table has no use for it.
    rows: Array | None
    counters: Counters | None
    usage: Integers | None
    admission: NDArray[np.int32] | None


def read_stored(
    state: Mapping[str, Any], width: int, dtype: str, max_rows: int | None, admission_counters: int
) -> Stored:
    """The arguments after the first describe the table that is to take it."""
    if unknown := [name for name in state if name not in Stored._fields]:
        raise ValueError(f"a dynamic table has no array {unknown[0]!r}")
    if (ids := _integers(state, "ids")) is None:
        raise ValueError("a dynamic table needs its 'ids'")
    count = len(ids)
    ascending = ids if np.all(ids[1:] > ids[:-1]) else np.sort(ids)
    if (repeats := ascending[1:][ascending[1:] == ascending[:-1]]).size:
        raise ValueError(f"'ids' holds {repeats[0]} more than once")
    if max_rows is not None and count > max_rows:
        raise ValueError(f"there are {count} ids, but the table's max_rows is {max_rows}")
    if (rows := state.get("rows")) is not None:
        if not hasattr(rows, "__dlpack__"):
            raise TypeError(f"'rows' has type {type(rows).__name__}, expected an array")
        found, expected = (dtype_name(rows.dtype), tuple(rows.shape)), (dtype, (count, width))
        if found != expected:
            raise ValueError(
                "'rows' is {} of shape {}, expected {} of shape {}".format(*found, *expected)
            )
    usage = _integers(state, "usage", count) if max_rows is not None else None
    if usage is not None and not np.all((usage >> 32 >= 1) & (usage >> 32 <= _MOST_USES)):
        raise ValueError(f"'usage' is damaged: its counts are not all 1 to {_MOST_USES}")
    admission = _integers(state, "admission", dtype="int32") if admission_counters else None
    if admission is not None and len(admission) != admission_counters:
        raise ValueError(
            f"{len(admission)} counters for admission were stored, but the table has "
            f"{admission_counters}; make it with admission_counters={len(admission)}"
        )
    return Stored(
        ids, *_placement(state, count, max_rows), rows, _counters(state), usage, admission
    )


def _integers(
    state: Mapping[str, Any], name: str, count: int | None = None, dtype: str = "int64"
) -> NDArray[Any] | None:
    if (given := state.get(name)) is None:
        return None
    array: NDArray[Any] = on_host(FRAMEWORKS.as_signed(given) if name == "ids" else given)
    if array.ndim != 1 or count not in (None, len(array)):
        expected = "one axis" if count is None else (count,)
        raise ValueError(f"{name!r} has shape {array.shape}, expected {expected}")
    if array.size and not (array.dtype.kind in "iu" and np.can_cast(array.dtype, dtype)):
        raise ValueError(f"{name!r} has type {array.dtype}, expected {dtype}")
    return np.require(array, dtype, ["C", "A", "W"])


def _placement(
    state: Mapping[str, Any], count: int, max_rows: int | None
) -> tuple[Integers, Integers]:
    """The rows' numbers and the free rows, as stored if they fit, and else with no gap."""
    rows, free = _integers(state, "row_numbers", count), _integers(state, "free_rows")
    nothing = np.empty(0, np.int64)
    if rows is None:
        return np.arange(count, dtype=np.int64), nothing
    if free is not None:
        used = np.concatenate([rows, free])
        is_named = np.zeros(len(used), bool)
        is_named[used[(used >= 0) & (used < len(used))]] = True
        if not is_named.all():
            raise ValueError(
                "'row_numbers' and 'free_rows' are damaged: they do not name each row once"
            )
        if max_rows is None or len(used) <= max_rows:
            return rows, free
    return np.argsort(np.argsort(rows, kind="stable")).astype(np.int64), nothing


def _counters(state: Mapping[str, Any]) -> Counters | None:
    if (array := _integers(state, "counters", len(Counters._fields))) is None:
        return None
    counters = Counters(*array.view(np.uint64).tolist())
    if max(counters.period, counters.step_start, counters.steps, counters.hand) >> 32:
        raise ValueError("'counters' is damaged: a clock does not fit in 32 bits")
    return counters
