"""One rank's part of a table, and how checkpoints see it as part of the whole."""

import importlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._rules import ROW_SUM, Rule
from .._attached import Attachment
from .._sets import BoundSet
from .placement import Table

# New tables are drawn in blocks of about this many numbers.
_BLOCK = 2**20


class Shard(Attachment):
    """The mark on a sharded collection's parameter, on every rank, even one that holds nothing."""

    def __init__(self, table: Table, group: Any, rank: int) -> None:
        self.table = table
        self._group = group
        part = table.part_on(rank)
        self.is_held = part is not None
        self.rows, self.columns = part or (range(0), range(table.width))
        # A weak reference to the `LocalTables` that it is updated with.
        self._neighbours: Any = None
        self._seat = 0

    def join(self, neighbours: object, seat: int) -> None:
        self._neighbours, self._seat = weakref.ref(neighbours), seat

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's view of the table, or of something with a number for each row."""
        runs = self.rows, self.columns
        return whole[tuple(slice(run.start, run.stop) for run in runs[: whole.dim()])]

    def draw(self, target: Tensor, seeds: Iterator[int]) -> None:
        """Fills it from N(0, 1), with numbers that do not depend on the placement."""
        rows, width = self.table.rows, self.table.width
        block = max(1, _BLOCK // width)
        generator = torch.Generator(target.device)
        for start, seed in zip(range(0, rows, block), seeds, strict=False):
            low, high = max(start, self.rows.start), min(start + block, self.rows.stop)
            if low < high:
                drawn = target.new_empty(min(block, rows - start), width)
                drawn.normal_(generator=generator.manual_seed(seed))
                own = drawn[low - start : high - start, self.columns.start : self.columns.stop]
                target[low - self.rows.start : high - self.rows.start] = own

    def as_whole(self, own: Tensor) -> Tensor:
        """A `DTensor` over `own`, which is the shard, its state or its step count."""
        if own.storage_offset():  # async_save fails on a DTensor that has one
            own = torch.from_dlpack(own)
        shape = torch.Size((self.table.rows, self.table.width)[: own.dim()])
        stride = torch.empty(shape, device="meta").stride()
        layout = self._layout(own.device, own.dim())
        return _distributed().DTensor.from_local(own, *layout, shape=shape, stride=stride)

    def own_part(self, given: Tensor) -> Tensor:
        """This rank's part of a whole tensor, or of one from `as_whole`."""
        whole_shape = (self.table.rows, self.table.width)[: given.dim()]
        if given.shape != whole_shape:
            raise ValueError(
                f"load_state_dict: got shape {tuple(given.shape)} for table {self.table.name!r}, "
                f"expected the whole table's {whole_shape}"
            )
        if not hasattr(given, "to_local"):
            return self.cut(given)
        own = given.to_local()
        mesh, placements = self._layout(own.device, given.dim())
        if not given.device_mesh.mesh.equal(mesh.mesh) or given.placements != placements:
            raise ValueError(
                f"load_state_dict: table {self.table.name!r} was sharded in another way; "
                "torch.distributed.checkpoint.load can change the placement"
            )
        return own if self.is_held else own.new_empty(0, self.table.width)

    def whole_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Tables that are updated together share a step count, but may be loaded with their own.
        step = torch.as_tensor(state.get("step", 0)).clone()
        return {name: self.as_whole(own) for name, own in {**state, "step": step}.items()}

    def own_state(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        given = {name: value for name, value in state.items() if value is not None}
        own = {name: self.own_part(torch.as_tensor(value)) for name, value in given.items()}
        return own if self.is_held else {}

    def seat(self, _: Tensor) -> tuple[BoundSet | None, int] | None:
        """The set that its gradient will be queued for, and its place there."""
        if not self.is_held:
            return None
        neighbours = self._neighbours and self._neighbours()
        return (neighbours.owner_of(self._seat), self._seat) if neighbours else (None, 0)

    def check_rule(self, rule: Rule) -> None:
        if ROW_SUM in rule.kinds and self.table.cut_axis() == 1:
            raise ValueError(
                f"{rule.name}: table {self.table.name!r} is column_wise, but the rule needs whole "
                "rows; use another placement or another optimizer"
            )

    def _layout(self, device: torch.device, axes: int) -> tuple[Any, tuple[Any]]:
        distributed, axis = _distributed(), self.table.cut_axis()
        ranks = [dist.get_global_rank(self._group, rank) for rank in self.table.placement.ranks]
        # A checkpoint needs no group of these ranks, and making one would involve all processes.
        mesh = distributed.DeviceMesh(device.type, ranks, _init_backend=False)
        is_cut = axis is not None and axis < axes
        return mesh, (distributed.Shard(axis) if is_cut else distributed.Replicate(),)


def _distributed() -> Any:
    """It is slow to import, and only checkpoints need it."""
    return importlib.import_module("torch.distributed.tensor")


def shard_of(parameter: Tensor | None) -> Shard | None:
    shard = getattr(parameter, "_cuembed_shard", None)
    return shard if isinstance(shard, Shard) else None


class ShardedBag(nn.Module):
    """Holds a shard as `weight`, which its state dict shows as the whole table."""

    def __init__(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._shard = shard
        shape = len(shard.rows), len(shard.columns)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.weight._cuembed_shard = shard

    def extra_repr(self) -> str:
        table = self._shard.table
        return f"{table.rows}, {table.width}, mode={table.mode!r}, {table.placement}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        destination[f"{prefix}weight"] = self._shard.as_whole(self.weight.detach())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        key = f"{prefix}weight"
        if isinstance(given := state_dict.get(key), Tensor):
            state_dict[key] = self._shard.own_part(given)
        # A view of a whole table must not take the parameter's place.
        copying = metadata | {"assign_to_params_buffers": False}
        super()._load_from_state_dict(state_dict, prefix, copying, *rest)
