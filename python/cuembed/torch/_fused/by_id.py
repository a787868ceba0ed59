"""A dynamic table's optimizer state, which lies with its rows and so belongs to their ids.

An optimizer's `state` has a `LiveArray` where a plain table's has a tensor. A state dict has copies
in the order of the table's ids, and those ids under `"ids"`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._optim.optimizer import Optimizer
from ..._optim.rules import StateArray
from ..._tables.dynamic import DynamicTable
from .._tables.wrapped.base import as_tensor


class LiveArray:
    """The ids of a table, or one array of its state. It is copied and pickled as a tensor."""

    def __init__(
        self, optimizer: Optimizer, name: str, table: DynamicTable, array: StateArray | None
    ) -> None:
        self.optimizer, self.name, self.table, self.array = optimizer, name, table, array

    def listing(self) -> tuple[Tensor, Tensor]:
        ids, rows = self.table._listing()
        return as_tensor(ids), as_tensor(rows)

    def read(self) -> Tensor:
        ids, rows = self.listing()
        if self.array is None:
            return ids.clone()
        return self.optimizer._read_state(self.name, self.array.name, rows)

    def write(self, rows: Tensor, values: Tensor) -> None:
        assert self.array is not None
        self.optimizer._write_state(self.name, self.array.name, rows, values.float())

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<{self.array.name if self.array else 'ids'} of {self.table!r}; see state_dict()>"


def live_arrays(
    optimizer: Optimizer, name: str, table: DynamicTable, arrays: Mapping[str, StateArray]
) -> dict[str, LiveArray]:
    # A handle of their own stays on these rows when `module.to()` moves the user's table.
    own = table._frozen()
    each = {"ids": None, **arrays} if arrays else {}
    return {key: LiveArray(optimizer, name, own, array) for key, array in each.items()}


def is_live(state: Mapping[str, Any]) -> bool:
    return isinstance(state.get("ids"), LiveArray)


def copied(value: Any) -> Any:
    return value.read() if isinstance(value, LiveArray) else value


def write_by_id(target: Mapping[str, Any], source: Mapping[str, Any]) -> None:
    """Copies arrays of state. An id that `source` lacks starts afresh, as does an array."""
    ids, rows = target["ids"].listing()
    given = copied(source.get("ids"))
    given = ids[:0] if not isinstance(given, Tensor) else given.to(ids.device)
    is_same, known, positions = given.equal(ids), rows, slice(None)
    if not is_same:
        is_known, (ascending, order) = torch.isin(ids, given), given.sort()
        known, positions = rows[is_known], order[torch.searchsorted(ascending, ids[is_known])].cpu()
    for key, own in target.items():
        if not isinstance(own, LiveArray) or own.array is None:
            continue
        values = copied(source.get(key))
        if not is_same or not isinstance(values, Tensor):
            initial = rows.new_full((), own.array.initial_value, dtype=torch.float32)
            own.write(rows, initial.expand(own.array.shape_for((len(ids), own.table.width))))
        if isinstance(values, Tensor):
            own.write(known, values[positions])


def has_other_ids(target: Mapping[str, Any], source: Mapping[str, Any]) -> bool:
    """Whether `source` has state for ids that the table of `target` lacks."""
    if not is_live(target) or "ids" not in source:
        return False
    ids = target["ids"].listing()[0]
    return not torch.isin(source["ids"].to(ids.device), ids).all()
