"""One rank's shard of a dynamic table, which is a `DynamicTable` of its own."""

import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._arguments import dtype_name
from ..._frameworks import FRAMEWORKS
from ..._tables.devices import on_host
from ..._tables.dynamic import DynamicTable
from ..._types import ArrayLike
from .._tables.wrapped import DynamicWeight
from .._tables.wrapped.base import as_tensor
from .hashed import HashRange, arrays_for
from .peers import Peers
from .placement import Table
from .shard import Shard, ShardedTable
from .step.batch import raise_deferred_errors


class DynamicShard(Shard):
    def __init__(self, table: Table, peers: Peers) -> None:
        super().__init__(table, peers)
        self.rows, ranks = range(0), table.placement.ranks
        self.range = HashRange(ranks.index(peers.rank) if self.is_held else 0, len(ranks))

    def named(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As they stand in a state dict."""
        return {self.range.prefix() + name: array for name, array in arrays.items() if self.is_held}

    def refuse_foreign(self, ids: ArrayLike) -> None:
        given = _read_ids(ids).flatten()
        if len(foreign := given[~self.range.owns(given)]):
            raise ValueError(
                f"assign: id {int(foreign[0])} belongs to another rank's shard of table "
                f"{self.table.name!r}, so no lookup would find it here; call assign on the table's "
                "module instead of its weight.table, on every rank and with the same ids"
            )

    def whole_shape(self) -> list[int]:
        return [0, self.table.width]

    def whole_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        step, arrays = _apart(state)
        return super().whole_state(step) | self.named(arrays)

    def own_state(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        step, arrays = _apart(state)
        return super().own_state(step) | arrays_for(self.range, arrays) if self.is_held else {}


def _read_ids(ids: ArrayLike) -> Tensor:
    """As int64 on the host."""
    array = on_host(FRAMEWORKS.as_signed(ids))
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"assign: ids has type {array.dtype}, expected integers")
    return torch.from_numpy(np.array(array, np.int64, order="C"))


def _apart(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The step count, which all shards share, and the arrays."""
    arrays = dict(state)
    return {"step": arrays.pop("step", 0)}, arrays


class ShardedDynamicTable(ShardedTable):
    """On a rank that holds nothing, and on the meta device, `weight` is a plain empty matrix."""

    _shard: DynamicShard

    def _declare(self, declared: DynamicTable, seed: int) -> None:
        self._options = declared._arguments()
        if declared.name is None:
            self._options["name"] = self._shard.table.name
        if declared.max_rows is not None:
            self._options["max_rows"] = -(-declared.max_rows // self._shard.range.total)
        self._sources = [declared] if self._shard.is_held and len(declared) else []

    def reset_parameters(self) -> None:
        """Empties the table. The ids that the given one had are copied only the first time."""
        if not isinstance(self.weight, DynamicWeight):
            return
        like = torch.empty(0, dtype=torch.int64, device="cpu")
        state = {"ids": like}
        for source in self._sources:
            state = {name: as_tensor(own) for name, own in source._state(like=like).items()}
            # Its counters would bring the key of a table that has no name.
            if source.name is None:
                del state["counters"]
            state = arrays_for(self._shard.range, state, self.weight.table)
            state["rows"] = state["rows"].to(self.weight.dtype)
        self.weight.table._load(state)
        self._sources = []

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """`DynamicTable.assign` for the whole table. Each rank keeps the rows that it owns.

        Every rank must call it with the same ids. If one rank raises, all do, but a shard that has
        no room does not undo what the others have written.
        """
        shard = self._shard
        own: list[Tensor] = []

        def select() -> int:
            if self.weight.is_meta:
                raise ValueError(f"assign: table {shard.table.name!r} needs to_empty() first")
            given = _read_ids(ids)
            values = as_tensor(rows if hasattr(rows, "__dlpack__") else np.asarray(rows, float))
            if values.shape != (expected := (*given.shape, shard.table.width)):
                raise ValueError(
                    f"assign: rows has shape {tuple(values.shape)}, expected {expected}"
                )
            is_own = shard.range.owns(given)
            own[:] = given[is_own], values[is_own]
            return zlib.crc32(given.numpy().tobytes())

        def write() -> None:
            if shard.is_held:
                self.weight.table.assign(*(array.to(self.weight.device) for array in own))
                raise_deferred_errors(self.weight.device)

        digests = shard.peers.on_all_ranks(select)
        if differing := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ValueError(
                f"assign: rank {differing[0]} has other ids than rank 0, but each rank keeps only "
                "those that it owns; give every rank the same ids"
            )
        shard.peers.on_all_ranks(write)

    def _mark(self) -> None:
        weight, shard = self.weight, self._shard
        if shard.is_held and not weight.is_meta and not isinstance(weight, DynamicWeight):
            where: dict[str, Any] = {
                "device": str(weight.device),
                "dtype": dtype_name(weight.dtype),
            }
            table = DynamicTable(**self._options | where)
            table._check_assigned = shard.refuse_foreign if shard.range.total > 1 else None
            self.weight = nn.Parameter(DynamicWeight.of(table), weight.requires_grad)
        if prefix := shard.range.prefix():
            # torch.distributed.checkpoint follows each part of a state dict's key by `getattr`.
            setattr(
                self.weight, prefix[:-1], SimpleNamespace(**dict.fromkeys(DynamicWeight._entries))
            )
        super()._mark()

    def _own_arrays(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        start = f"{prefix}weight."
        given = {key[len(start) :]: own for key, own in state_dict.items() if key.startswith(start)}
        return arrays_for(self._shard.range, given, self.weight.table)

    def _check_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        name = self._shard.table.name
        if f"{prefix}weight" in state_dict:
            raise ValueError(
                f"load_state_dict: table {name!r} is dynamic, but the given one is not"
            )
        if self.weight.is_meta:
            raise ValueError(f"load_state_dict: dynamic table {name!r} needs to_empty() first")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        if isinstance(self.weight, DynamicWeight):
            arrays = self._shard.named({key[1:]: own for key, own in self.weight._state().items()})
            destination.update({f"{prefix}weight.{key}": own for key, own in arrays.items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, *found: Any
    ) -> None:
        missing, _, errors = found
        if not isinstance(self.weight, DynamicWeight):
            return
        try:
            if arrays := self._own_arrays(state_dict, prefix):
                self.weight._load({f".{name}": own for name, own in arrays.items()}, False)
                self._sources = []
            else:
                missing.append(f"{prefix}weight.{self._shard.range.prefix()}ids")
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix}weight: {error}")
