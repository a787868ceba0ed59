"""Matches a file with the tables and the optimizer that it is to be loaded into."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._arguments import name_difference
from .._tables.devices import on_host
from .._tables.dynamic import DynamicTable
from .._tables.id_listing import held
from .._tables.quantized import QuantizedTable
from .._types import Array
from .arrays import BlockArray, block_array
from .contents import STATE_PREFIX, Contents
from .format import Reader
from .raw_ids import empty_like, keys_of, names_with_ids, read_records
from .subject import Counters


@dataclass(frozen=True)
class LoadReport:
    """What `cuembed.load(..., partial=True)` did.

    Attributes:
        loaded: For each table that the file holds, how many of its first rows were loaded.
        left: The tables that the file lacks, which are as they were.
        without_state: The loaded tables whose optimizer state the file lacks, so that it is as it
            was. In a dynamic table, it stays with its ids.
        unused: The file's tables that were not asked for.
    """

    loaded: dict[str, int]
    left: list[str]
    without_state: list[str]
    unused: list[str]


class Loading:
    """The constructor makes every check, and changes no table or state."""

    def __init__(self, contents: Contents, file: Reader, is_partial: bool) -> None:
        self._contents, self._file, self._is_partial = contents, file, is_partial
        # Each array to write, with its key in the file.
        self._copies: list[tuple[str, BlockArray]] = []
        self._counter_writes: list[Callable[[], None]] = []
        # The records of each table that has raw ids.
        self._records: dict[str, dict[str, Array]] = {}
        self._with_ids = names_with_ids(file.entries)
        parts = {key for name in self._with_ids for key in keys_of(name)}
        stored = [k for k in file.entries if not k.startswith(STATE_PREFIX) and k not in parts]
        stored += self._with_ids
        # The name in the file of each table that it holds.
        self._sources = self._find_tables(stored)
        self._rows = {name: self._add_table(name, key) for name, key in self._sources.items()}
        self._without_state = self._add_states() if contents.trained else []
        file.verify([*self._copies, *self._rows_by_id()])
        # This sets memory aside, so it comes after all that can be refused without any.
        self._id_writes = [self._add_ids(name) for name in self._records]
        left = [name for name in contents.tables if name not in self._sources]
        used = set(self._sources.values())
        self.report = LoadReport(
            self._rows, left, self._without_state, [key for key in stored if key not in used]
        )

    def run(self) -> None:
        self._contents.sync_caches(will_write=True)
        with ExitStack() as stack:
            for name in self._records:
                if isinstance(table := self._contents.with_ids[name], DynamicTable):
                    stack.enter_context(table._keeping_state(but=self._loaded_optimizers(name)))
            stack.enter_context(held(self._contents.with_ids.values()))
            self._file.copy_to(self._copies, first=self._id_writes, then=self._counter_writes)

    def _loaded_optimizers(self, name: str) -> list[object]:
        """Those whose state for this table comes from the file."""
        return [] if name in self._without_state else self._contents.subject.optimizers()

    def _find_tables(self, stored: list[str]) -> dict[str, str]:
        tables, aliases = self._contents.tables, self._contents.subject.aliases
        known, found = set(stored), {}
        for name in tables:
            if keys := [key for key in (name, *aliases.get(name, ())) if key in known]:
                found[name] = keys[0]
        if len(found) < len(tables) and not self._is_partial:
            difference = name_difference(stored, [found.get(name, name) for name in tables])
            raise ValueError(f"the file holds other tables than those given: {difference}")
        return found

    def _add_table(self, name: str, source: str) -> int:
        contents, has_ids = self._contents, source in self._with_ids
        if has_ids != (name in contents.with_ids):
            kinds = ("raw ids", "numbered rows") if has_ids else ("numbered rows", "raw ids")
            raise ValueError(
                f"{source!r} has {kinds[0]} in the file, but the table to load it into has "
                f"{kinds[1]}"
            )
        table, key = contents.tables[name], f"{source}.rows" if has_ids else source
        if key not in self._file.entries:
            raise ValueError(f"the file has the ids of {source!r}, but lacks {key!r}")
        packing = contents.packings.get(contents.key_of(name), "not quantized")
        if self._file.packing(key) not in (None, packing):
            raise ValueError(
                f"{key!r} is quantized ({self._file.packing(key)}) in the file, but the table to "
                f"load it into is {packing}"
            )
        if has_ids:
            self._records[name] = read_records(self._file, source)
            rows = len(self._records[name]["ids"])
            self._check(key, table.top(rows), rows)
            return rows
        shape = self._file.entries[key].shape
        is_longer = shape[1:] == table.shape[1:] and shape[0] < table.shape[0]
        rows = shape[0] if is_longer and self._is_partial else table.shape[0]
        advice = "; partial=True loads the stored rows at its top" if is_longer else ""
        self._check(key, table, rows, "" if self._is_partial else advice)
        self._copies.append((key, table.top(rows)))
        return rows

    def _rows_by_id(self) -> list[tuple[str, BlockArray]]:
        tables, sources = self._contents.tables, self._sources
        return [(f"{sources[n]}.rows", tables[n].top(self._rows[n])) for n in self._records]

    def _add_ids(self, name: str) -> Callable[[], None]:
        """Makes room for a table's rows, and returns what then gives it the file's ids."""
        table, records = self._contents.with_ids[name], self._records[name]
        rows = self._contents.tables[name].top(self._rows[name])
        try:
            if isinstance(table, DynamicTable):
                # A changed model may count for admission in another number of cells.
                cells = table._bound.admission_counters
                if self._is_partial and len(records.get("admission", ())) != cells:
                    records.pop("admission", None)
                write_ids = table._loader(records, but=self._loaded_optimizers(name))
            else:
                rows, write_ids = self._prepare_quantized(name, table, records["ids"])
        except ValueError as error:
            raise ValueError(f"table {name!r}: {error}") from None
        self._copies.append((f"{self._sources[name]}.rows", rows))
        return write_ids

    def _prepare_quantized(
        self, name: str, table: QuantizedTable, ids: Array
    ) -> tuple[BlockArray, Callable[[], None]]:
        if np.array_equal(on_host(table.ids), ids):
            return self._contents.tables[name], lambda: None
        if table.shape[0] > 0:
            raise ValueError(
                "it has other ids than the file, and a quantized table's cannot change; load into "
                "an empty one, such as quantize gives for a new DynamicTable"
            )
        new = empty_like(table, ids)
        return block_array(new.data), self._contents.subject.adoption(name, new)

    def _check(self, key: str, array: BlockArray, rows: int | None, advice: str = "") -> None:
        entry = self._file.entries[key]
        shape = () if rows is None else (rows, *array.shape[1:])
        if (entry.dtype, entry.shape) != (array.dtype, shape):
            raise ValueError(
                f"{key!r} is {entry.dtype} of shape {entry.shape} in the file, but the array "
                f"to load it into is {array.dtype} of shape {array.shape}{advice}"
            )

    def _add_states(self) -> list[str]:
        """Returns the tables that keep the state that they have."""
        contents, entries = self._contents, self._file.entries
        names = [name for name in self._sources if name in contents.trained]
        if not any(key.startswith(STATE_PREFIX) for key in entries):
            if self._is_partial:
                return names
            raise ValueError("the file holds no optimizer state; load it without the optimizer")
        if lacking := [field for field in Counters._fields if STATE_PREFIX + field not in entries]:
            raise ValueError(f"the file's optimizer state lacks {STATE_PREFIX + lacking[0]!r}")
        by_source = _state_keys(entries)
        stored = {name: by_source.get(source, []) for name, source in self._sources.items()}
        # Plain SGD keeps no array, but its count of steps keys the rounding of a 16-bit table.
        contents.make_state(
            name
            for name in names
            if stored[name] or (not by_source and self._number(name, "step") > 0)
        )
        kept = [name for name in names if contents.states.get(name) and not stored[name]]
        if self._is_partial:
            names = [name for name in names if name not in kept]
        wanted = [
            (f"{STATE_PREFIX}{self._sources[name]}.{kind}", name, array)
            for name in names
            for kind, array in contents.states.get(name, {}).items()
        ]
        found = [key for name in (names if self._is_partial else stored) for key in stored[name]]
        if difference := name_difference(found, [key for key, *_ in wanted]):
            raise ValueError(f"the file holds the state of a different optimizer: {difference}")
        for key, name, array in wanted:
            self._check(key, array, self._rows[name])
            self._copies.append((key, array.top(self._rows[name])))
        self._add_counters(names)
        return kept

    def _add_counters(self, names: list[str]) -> None:
        by_owner: dict[Hashable, dict[str, Counters]] = defaultdict(dict)
        for name in names:
            counters = Counters(*(self._number(name, field) for field in Counters._fields))
            if counters.step < 0:
                raise ValueError(f"the step count is {counters.step}, expected 0 or more")
            by_owner[self._contents.trained[name].owner][name] = counters
        for each in by_owner.values():
            _, latest = max((own.step, name) for name, own in each.items())
            others = [name for name in each if each[name].step != each[latest].step]
            if others and not self._is_partial:
                raise ValueError(
                    f"the file has {each[latest].step} steps for {latest!r} and "
                    f"{each[others[0]].step} for {others[0]!r}, but this optimizer has one count "
                    "for both; partial=True takes the larger"
                )
            self._counter_writes.append(partial(self._contents.trained[latest].write, each[latest]))

    def _number(self, name: str, field: str) -> int:
        key = f"{STATE_PREFIX}{self._sources[name]}.{field}"
        key = key if key in self._file.entries else STATE_PREFIX + field
        number = np.zeros((), np.int64)
        self._check(key, block_array(number), rows=None)
        self._file.fetch(key, block_array(number))
        return int(number)


def _state_keys(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys of each table's state arrays, by the table's name in the file."""
    found: dict[str, list[str]] = {}
    for key in keys:
        table, dot, kind = key.removeprefix(STATE_PREFIX).rpartition(".")
        if key.startswith(STATE_PREFIX) and dot and kind not in Counters._fields:
            found.setdefault(table, []).append(key)
    return found
