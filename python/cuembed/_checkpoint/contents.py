"""What a checkpoint of some tables and an optimizer holds."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._frameworks.host import FLOAT_TYPES
from .._tables.cached import behind_cache
from .._tables.dynamic import DynamicTable
from .._tables.quantized import QuantizedTable, has_raw_ids
from .._types import Array
from .arrays import BlockArray, block_array
from .header import METADATA
from .raw_ids import NumberedRows, keys_of, records_of
from .subject import RowState, Subject, Trained

STATE_PREFIX = "__optimizer__."


class Contents:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        given = {name: behind_cache(table) for name, table in subject.tables.items()}
        self.tables = {name: _table(name, table) for name, table in given.items()}
        self.with_ids = {name: table for name, table in given.items() if has_raw_ids(table)}
        self.packings = {
            self.key_of(name): f"{table.format}, width {table.shape[1]}"
            for name, table in given.items()
            if isinstance(table, QuantizedTable)
        }
        if not self.tables:
            raise ValueError("table_or_tables is empty, expected 1 or more tables")
        for name in self.with_ids:
            if taken := [key for key in keys_of(name) if key in given]:
                raise ValueError(
                    f"a table cannot be named {taken[0]!r}: the file keeps that for table {name!r}"
                )
        self._find_state()

    def key_of(self, name: str) -> str:
        """That of a table's rows."""
        return f"{name}.rows" if name in self.with_ids else name

    def make_state(self, names: Iterable[str]) -> None:
        """Gives state to those of these tables that have none, because they are frozen."""
        if labels := [self.trained[name].label for name in names if name not in self.states]:
            self.subject.make_state(labels)
            self._find_state()

    def _find_state(self) -> None:
        """Finds each table's state, under the name that the table has in this call."""
        has_optimizer = self.subject.optimizer is not None
        self.trained = _by_name(self.subject.trained(), self.tables) if has_optimizer else {}
        self.states = {
            name: {kind: _state(own.table, array) for kind, array in own.arrays.items()}
            for name, own in self.trained.items()
            if own.arrays is not None
        }

    def arrays(self) -> dict[str, BlockArray]:
        """All that a save writes. It reads the step counts, so the GPU must be idle."""
        tables: dict[str, BlockArray] = {}
        counts = {name: table.shape[0] for name, table in self.tables.items()}
        for name, table in self.tables.items():
            if name in self.with_ids:
                records = records_of(self.with_ids[name])
                tables |= {f"{name}.{key}": block_array(own) for key, own in records.items()}
                counts[name] = len(records["ids"])
            tables[self.key_of(name)] = table.top(counts[name])
        if not self.trained:
            return tables
        state = {key: block_array(np.array(value)) for key, value in self._numbers().items()}
        for kind in dict.fromkeys(kind for own in self.states.values() for kind in own):
            state |= {
                f"{name}.{kind}": own[kind].top(counts[name])
                for name, own in self.states.items()
                if kind in own
            }
        return tables | {STATE_PREFIX + key: array for key, array in state.items()}

    def _numbers(self) -> dict[str, np.generic]:
        """A table has a step count or a seed of its own only where that differs from the common."""
        by_owner = {own.owner: own for own in self.trained.values()}
        read = {owner: own.read() for owner, own in by_owner.items()}
        counters = {name: read[own.owner] for name, own in self.trained.items()}
        common = max(counters.values(), key=lambda own: own.step)._asdict()
        numbers: dict[str, np.generic] = {key: np.int64(value) for key, value in common.items()}
        # The rate is stored for the record. Like the other hyperparameters, it is never loaded.
        numbers["lr"] = np.float64(self.subject.rate())
        for name, own in counters.items():
            differing = {key: value for key, value in own._asdict().items() if value != common[key]}
            numbers |= {f"{name}.{key}": np.int64(value) for key, value in differing.items()}
        return numbers

    def check_writable(self) -> None:
        for name, table in self.tables.items():
            if reason := table.why_read_only():
                raise ValueError(f"table {name!r} is read-only: {reason}")

    def sync_caches(self, will_write: bool) -> None:
        """A row's state lies in the same cache as the row, so it is written back too."""
        for table in self.tables.values():
            table.sync_caches(will_write)

    def wait(self) -> None:
        for own in (self.tables, *self.states.values()):
            for array in own.values():
                array.wait()

    def is_capturing(self) -> bool:
        return any(array.is_capturing() for array in self.tables.values())


def _rows_of(table: Array) -> BlockArray:
    if isinstance(table, DynamicTable):
        return NumberedRows(table)
    return block_array(behind_cache(table))


def _state(table: Any, array: Array | RowState) -> BlockArray:
    return NumberedRows(table, array) if isinstance(array, RowState) else block_array(array)


def _table(name: object, table: Array) -> BlockArray:
    if not isinstance(name, str):
        raise TypeError(f"a table is named {name!r}, expected a string")
    if name == METADATA or name.startswith(STATE_PREFIX):
        raise ValueError(
            f"a table cannot be named {name!r}: the file keeps {METADATA!r}, and the names that "
            f"begin with {STATE_PREFIX!r}, for itself"
        )
    try:
        if isinstance(table, QuantizedTable):
            return block_array(table.data)
        array = _rows_of(table)
    except TypeError as error:
        raise TypeError(f"table {name!r}: {error}") from None
    except (ValueError, BufferError, RuntimeError) as error:
        raise ValueError(f"table {name!r}: {error}") from None
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"table {name!r} has type {array.dtype}, expected one of {', '.join(FLOAT_TYPES)}"
        )
    if len(array.shape) != 2 or array.shape[1] == 0:
        raise ValueError(
            f"table {name!r} has shape {array.shape}, expected (rows, width) with a width of 1 or "
            "more"
        )
    return array


def _by_name(trained: list[Trained], tables: Mapping[str, BlockArray]) -> dict[str, Trained]:
    # A tied table has several names. The one that is taken must not depend on their order.
    names = {tables[name].identity(): name for name in sorted(tables, reverse=True)}

    def name_of(own: Trained) -> str:
        if own.table is None:
            return own.label
        if (identity := _rows_of(own.table).identity()) not in names:
            raise ValueError(
                f"the optimizer updates a table (its {own.label!r}) that is not among those given"
            )
        # Empty tables cannot be told apart by their address.
        is_plain = not isinstance(own.table, DynamicTable)
        is_same = is_plain and own.label in tables and tables[own.label].nbytes == 0
        return own.label if is_same else names[identity]

    found = list(map(name_of, trained))
    counts, by_name = Counter(found), {}
    for name, own in zip(found, trained, strict=True):
        # Two parameters may lie in one table, and then each has state of its own.
        key = name if counts[name] == 1 else own.label
        if key in by_name or key not in tables:
            raise ValueError(
                f"the optimizer has several states for table {name!r}; give each of its parameters "
                "among the tables"
            )
        by_name[key] = own
    return by_name
