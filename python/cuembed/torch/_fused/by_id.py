"""A dynamic table's optimizer state, which lies with its rows and so belongs to their ids.

An optimizer's `state` has a `LiveArray` where a plain table's has a tensor. A state dict has copies
in the order of the table's ids, and those ids under `"ids"`.

State can also belong to ids that the table lacks: the optimizer was loaded before its model, or the
model has been given other weights for a while. That state waits for a load to bring its ids, and is
part of every copy, until the next step frees it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
        self.optimizer, self.name, self.array = optimizer, name, array
        # A handle of its own stays on these rows when `module.to()` moves the user's table.
        self.table, self._memory = table._frozen(), table._bound
        # The ids whose state waits, and this array's values for them.
        self.waiting: tuple[Tensor, Tensor] | None = None

    def lies_in(self, table: DynamicTable) -> bool:
        return table._bound is self._memory

    def listing(self) -> tuple[Tensor, Tensor]:
        ids, rows = self.table._listing()
        return as_tensor(ids), as_tensor(rows)

    def read(self) -> Tensor:
        """A copy for the table's ids and the waiting ones, in ascending order of all those."""
        ids, rows = self.listing()
        if self.array is None:
            own = ids.clone()
        else:
            own = self.optimizer._read_state(self.name, self.array.name, rows)
        if self.waiting is None:
            return own
        others, values = (each.to(ids.device) for each in self.waiting)
        # An id that a lookup has admitted since then starts afresh.
        is_absent = ~torch.isin(others, ids)
        return torch.cat([own, values[is_absent]])[torch.cat([ids, others[is_absent]]).argsort()]

    def initial(self, count: int, device: torch.device) -> Tensor:
        """The values of that many new ids."""
        assert self.array is not None
        value = torch.full((), self.array.initial_value, dtype=torch.float32, device=device)
        return value.expand(self.array.shape_for((count, self.table.width)))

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
    each = {"ids": None, **arrays} if arrays else {}
    return {key: LiveArray(optimizer, name, table, array) for key, array in each.items()}


def is_live(state: Mapping[str, Any]) -> bool:
    return isinstance(state.get("ids"), LiveArray)


def copied(value: Any) -> Any:
    return value.read() if isinstance(value, LiveArray) else value


def write_by_id(target: Mapping[str, Any], source: Mapping[str, Any]) -> None:
    """Copies arrays of state. An id that `source` lacks starts afresh, as does an array.

    The state of the ids that the table lacks waits, in place of any that did so far.
    """
    ids, rows = target["ids"].listing()
    given = copied(source.get("ids"))
    given = ids[:0] if not isinstance(given, Tensor) else given.to(ids.device)
    is_same, known, positions = given.equal(ids), rows, slice(None)
    if not is_same:
        is_known, (ascending, order) = torch.isin(ids, given), given.sort()
        known, positions = rows[is_known], order[torch.searchsorted(ascending, ids[is_known])].cpu()
    absent = _where(~torch.isin(given, ids))
    left = {"ids": given[absent]}
    for key, own in _arrays(target).items():
        values = copied(source.get(key))
        if not is_same or not isinstance(values, Tensor):
            own.write(rows, own.initial(len(ids), rows.device))
        if isinstance(values, Tensor):
            own.write(known, values[positions])
            left[key] = values.detach()[absent].float()
        else:
            left[key] = own.initial(len(absent), rows.device)
    # The initial state need not wait, since an id without state gets it anyway.
    trained = _where(~_is_initial(target, left))
    others = left["ids"][trained]
    for key, values in left.items():
        target[key].waiting = (others, values[trained]) if len(others) else None


@contextmanager
def kept_by_id(live: Mapping[str, Any]) -> Iterator[None]:
    """Loading a table resets its state. This gives each id its own back."""
    arrays = _arrays(live)
    kept = {key: live[key].read() for key in ("ids", *arrays)}
    if (waiting := live["ids"].waiting) is not None:
        # A waiting id that a lookup has admitted gets its state too, unless it has newer state.
        positions = torch.searchsorted(kept["ids"], waiting[0])
        fresh = _where(_is_initial(live, {key: own[positions] for key, own in kept.items()}))
        for key, own in arrays.items():
            if own.waiting is not None:
                kept[key][positions[fresh]] = own.waiting[1][fresh].to(positions.device)
    try:
        yield
    finally:
        write_by_id(live, kept)


def free_waiting(state: Mapping[str, Any]) -> None:
    for own in state.values():
        if isinstance(own, LiveArray):
            own.waiting = None


def _arrays(live: Mapping[str, Any]) -> dict[str, LiveArray]:
    return {key: own for key, own in live.items() if isinstance(own, LiveArray) and key != "ids"}


def _is_initial(live: Mapping[str, Any], copies: Mapping[str, Tensor]) -> Tensor:
    """For each id of `copies`, whether all its state is that of a new id."""
    result = torch.ones_like(copies["ids"], dtype=torch.bool)
    for key, own in _arrays(live).items():
        is_equal = copies[key] == own.initial(len(result), copies[key].device)
        result &= (is_equal.all(1) if is_equal.dim() > 1 else is_equal).to(result.device)
    return result


def _where(mask: Tensor) -> Tensor:
    """Positions on the host, which can index a tensor on any device."""
    return mask.nonzero()[:, 0].cpu()
