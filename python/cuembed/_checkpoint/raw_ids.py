"""Tables that are looked up by raw ids: dynamic ones, and those quantized from them.

A file holds one as `<name>.rows`, in the order of its ids, and as *records*: `<name>.ids`, and the
other lists of integers that a resume needs. Only the records are held in memory whole.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .._frameworks import FRAMEWORKS
from .._tables.devices import framework_for, in_framework_of
from .._tables.dynamic import DynamicTable
from .._tables.dynamic.stored import Stored
from .._tables.quantized import QuantizedTable
from .._types import Array
from .arrays import Block, BlockArray, Buffer, block_array
from .format import Reader
from .header import Entry
from .subject import RowState

RECORDS = tuple(field for field in Stored._fields if field != "rows")
_ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def records_of(table: DynamicTable | QuantizedTable) -> dict[str, Array]:
    return table._state(with_rows=False) if isinstance(table, DynamicTable) else {"ids": table.ids}


def keys_of(name: str) -> list[str]:
    """All that such a table may have in a file."""
    return [f"{name}.{field}" for field in Stored._fields]


def names_with_ids(entries: Mapping[str, Entry]) -> list[str]:
    """No table is of int64, so these cannot be mistaken for plain tables with such names."""
    pairs = ((*key.rpartition("."), entry.dtype) for key, entry in entries.items())
    return [name for name, *rest in pairs if rest == [".", "ids", "int64"]]


def read_records(file: Reader, name: str) -> dict[str, Array]:
    if lost := [key for key in keys_of(name) if key not in file.entries and file.has_checksum(key)]:
        raise ValueError(
            f"the file is damaged: it has a checksum for {lost[0]!r}, but no such array"
        )
    records = {}
    for field in RECORDS:
        if (entry := file.entries.get(key := f"{name}.{field}")) is None:
            continue
        if entry.dtype not in ("int64", "int32") or len(entry.shape) != 1:
            raise ValueError(
                f"{key!r} is {entry.dtype} of shape {entry.shape}, expected one axis of integers"
            )
        records[field] = np.empty(entry.shape, entry.dtype)
        file.fetch(key, block_array(records[field]))
    if not np.all(records["ids"][1:] > records["ids"][:-1]):
        raise ValueError(f"the ids of {name!r} are not distinct and ascending")
    return records


def empty_like(table: QuantizedTable, ids: Array) -> QuantizedTable:
    """A table of the same format, width, framework and device, for these ids."""
    shape = len(ids), table.data.shape[1]
    rows = FRAMEWORKS.adapter_of(table.data).empty(table.data, shape, "uint8")
    return QuantizedTable(rows, table.format, width=table.shape[1], ids=ids)


class NumberedRows(BlockArray):
    """A dynamic table's rows, or an array of its state, in the order of its ids.

    It has no rows until `top` gives it some, since a load changes their count.
    """

    def __init__(self, table: DynamicTable, state: RowState | None = None) -> None:
        self._table = table
        self._read: Callable[[Array], Array] = state.read if state else table._read_rows
        self._write: Callable[[Array, Array], None] = state.write if state else table._write_rows
        self._adapter = FRAMEWORKS.adapter_of(table._bound.example)
        self.shape = (0, *state.row_shape) if state else (0, table.width)
        self.dtype, self.nbytes = "float32" if state else table.dtype, 0
        self.itemsize = _ITEM_SIZES[self.dtype]
        self._integer = f"int{8 * self.itemsize}"

    def read(self, block: Block, buffer: Buffer) -> None:
        rows = self._read(self._row_numbers[block[0]])
        block_array(rows).read((slice(None), block[1]), buffer)

    def write(self, block: Block, buffer: Buffer) -> None:
        # Reading first gives an array of the right type and device, and keeps the other columns
        # of a row that is longer than a block.
        rows = self._read(numbers := self._row_numbers[block[0]])
        block_array(rows).write((slice(None), block[1]), buffer)
        self._write(numbers, rows)

    @cached_property
    def _row_numbers(self) -> Any:
        return in_framework_of(framework_for(self.dtype), self._table._listing()[1])

    def address(self) -> int:
        return id(self._table)

    def identity(self) -> Hashable:
        return self.address()

    def why_read_only(self) -> None:
        return None

    def sync_caches(self, will_write: bool) -> None:
        """No cache can stand before the table's own memory."""

    def wait(self) -> None:
        block_array(self._table._bound.example).wait()
