"""Matches a file with the tables and the optimizer that it is to be loaded into."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._arguments import name_difference
from .arrays import BlockArray, block_array
from .contents import STATE_PREFIX, Contents
from .format import Reader
from .subject import Counters


@dataclass(frozen=True)
class LoadReport:
    """What `cuembed.load(..., partial=True)` did.

    Attributes:
        loaded: For each table that the file holds, how many of its first rows were loaded.
        left: The tables that the file lacks, which are as they were.
        without_state: The loaded tables whose optimizer state the file lacks, so that it is as it
            was.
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
        stored = [key for key in file.entries if not key.startswith(STATE_PREFIX)]
        # The name in the file of each table that it holds.
        self._sources = self._find_tables(stored)
        self._rows = {name: self._add_table(name, key) for name, key in self._sources.items()}
        without_state = self._add_states() if contents.trained else []
        file.verify(self._copies)
        left = [name for name in contents.tables if name not in self._sources]
        used = set(self._sources.values())
        self.report = LoadReport(
            self._rows, left, without_state, [key for key in stored if key not in used]
        )

    def run(self) -> None:
        self._contents.sync_caches(will_write=True)
        self._file.copy_to(self._copies, then=self._counter_writes)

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

    def _add_table(self, name: str, key: str) -> int:
        table = self._contents.tables[name]
        packing = self._contents.packings.get(name, "not quantized")
        if self._file.packing(key) not in (None, packing):
            raise ValueError(
                f"{key!r} is quantized ({self._file.packing(key)}) in the file, but the table to "
                f"load it into is {packing}"
            )
        shape = self._file.entries[key].shape
        is_longer = shape[1:] == table.shape[1:] and shape[0] < table.shape[0]
        rows = shape[0] if is_longer and self._is_partial else table.shape[0]
        advice = "; partial=True loads the stored rows at its top" if is_longer else ""
        self._check(key, table, rows, "" if self._is_partial else advice)
        self._copies.append((key, table.top(rows)))
        return rows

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
        copies = [(key, block_array(number))]
        self._check(*copies[0], rows=None)
        self._file.verify(copies)
        self._file.copy_to(copies)
        return int(number)


def _state_keys(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys of each table's state arrays, by the table's name in the file."""
    found: dict[str, list[str]] = {}
    for key in keys:
        table, dot, kind = key.removeprefix(STATE_PREFIX).rpartition(".")
        if key.startswith(STATE_PREFIX) and dot and kind not in Counters._fields:
            found.setdefault(table, []).append(key)
    return found
