"""What a checkpoint of some tables and an optimizer holds, and whether a file holds that."""

from collections.abc import Mapping, Sequence

from .._arguments import name_difference
from .._frameworks.host import FLOAT_TYPES
from .._optim.optimizer import Optimizer
from .._table_set import Tables, TableSet
from .._tables.cached import CachedTable
from .._tables.quantized import QuantizedTable
from .._types import Array
from .arrays import BlockArray, block_array
from .format import Reader
from .header import METADATA

_STATE_PREFIX = "__optimizer__."
# The rate is stored for the record. Like the other hyperparameters, it is never loaded.
_RATE = _STATE_PREFIX + "lr"


class Contents:
    def __init__(self, tables: Tables, optimizer: Optimizer | None) -> None:
        named = _named(tables)
        self._tables = {name: _table(name, table) for name, table in named.items()}
        self.packings = {
            name: f"{table.format}, width {table.shape[1]}"
            for name, table in named.items()
            if isinstance(table, QuantizedTable)
        }
        if not self._tables:
            raise ValueError("table_or_tables is empty, expected 1 or more tables")
        self._state = {} if optimizer is None else _state(optimizer, self._tables)
        self.arrays = self._tables | self._state

    def targets(self) -> dict[str, BlockArray]:
        """The arrays that a load writes to."""
        for name, table in self._tables.items():
            if reason := table.why_read_only():
                raise ValueError(f"table {name!r} is read-only: {reason}")
        return {key: array for key, array in self.arrays.items() if key != _RATE}

    def check_against(self, file: Reader) -> None:
        entries = file.entries
        stored_state = [key for key in entries if key.startswith(_STATE_PREFIX)]
        stored_tables = [key for key in entries if not key.startswith(_STATE_PREFIX)]
        if not set(self._tables) <= set(stored_tables):
            difference = name_difference(stored_tables, self._tables)
            raise ValueError(f"the file holds other tables than those given: {difference}")
        if self._state and not stored_state:
            raise ValueError("the file holds no optimizer state; load it without the optimizer")
        others = set(stored_tables) - set(self._tables)
        own_state = [key for key in stored_state if _table_of(key) not in others]
        if self._state and (difference := name_difference([*own_state, _RATE], self._state)):
            raise ValueError(f"the file holds the state of a different optimizer: {difference}")
        for key, array in self.targets().items():
            entry, packing = entries[key], self.packings.get(key, "not quantized")
            if file.packing(key) not in (None, packing):
                raise ValueError(
                    f"{key!r} is quantized ({file.packing(key)}) in the file, but the table to "
                    f"load it into is {packing}"
                )
            if (entry.dtype, entry.shape) != (array.dtype, array.shape):
                raise ValueError(
                    f"{key!r} is {entry.dtype} of shape {entry.shape} in the file, but the array "
                    f"to load it into is {array.dtype} of shape {array.shape}"
                )

    def sync_caches(self, will_write: bool) -> None:
        """A row's state lies in the same cache as the row, so it is written back too."""
        for table in self._tables.values():
            table.sync_caches(will_write)

    def wait(self) -> None:
        for array in self.arrays.values():
            array.wait()

    def is_capturing(self) -> bool:
        return any(array.is_capturing() for array in self._tables.values())


def _table_of(state_key: str) -> str:
    return state_key.removeprefix(_STATE_PREFIX).rpartition(".")[0]


def _named(tables: Tables) -> Mapping[str, Array]:
    if isinstance(tables, TableSet):
        return tables.tables
    if isinstance(tables, Mapping):
        return tables
    if isinstance(tables, Sequence) and not isinstance(tables, str):
        return {str(i): table for i, table in enumerate(tables)}
    return {"table": tables}


def _rows_of(table: Array) -> BlockArray:
    return block_array(table.host_table if isinstance(table, CachedTable) else table)


def _table(name: object, table: Array) -> BlockArray:
    if not isinstance(name, str):
        raise TypeError(f"a table is named {name!r}, expected a string")
    if name == METADATA or name.startswith(_STATE_PREFIX):
        raise ValueError(
            f"a table cannot be named {name!r}: the file keeps {METADATA!r}, and the names that "
            f"begin with {_STATE_PREFIX!r}, for itself"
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


def _state(optimizer: Optimizer, tables: Mapping[str, BlockArray]) -> dict[str, BlockArray]:
    """The state under the file's keys, which use the names that the tables have in this call."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer has type {type(optimizer).__module__}.{type(optimizer).__name__}, "
            "expected one from cuembed.optim"
        )
    # A tied table has several names. The one that is taken must not depend on their order.
    names = {tables[name].identity(): name for name in sorted(tables, reverse=True)}
    renamed = {}
    for own_name, table in optimizer._tables.items():
        identity = _rows_of(table).identity()
        if identity not in names:
            raise ValueError(
                f"the optimizer updates a table (its {own_name!r}) that is not among those given"
            )
        # Empty tables cannot be told apart by their address.
        is_same = own_name in tables and tables[own_name].nbytes == 0
        renamed[own_name] = own_name if is_same else names[identity]
    state = {}
    for key, array in optimizer._state.items():
        own_name, dot, suffix = key.rpartition(".")
        stored_key = f"{renamed[own_name]}.{suffix}" if dot else key
        state[_STATE_PREFIX + stored_key] = block_array(array)
    return state
