"""A rank's shard as a `DTensor` of the whole table, which is what checkpoints take."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from .. import _private
from .peers import Peers
from .placement import Table


class _Mesh(DeviceMesh):
    """A mesh with no process group: checkpoints need none, and making one involves all ranks."""

    def get_group(self, mesh_dim: Any = None) -> NoReturn:
        raise RuntimeError(
            "a sharded table's DTensor is only for saving, loading and full_tensor(); give whole "
            "tensors to the module's or the optimizer's own load_state_dict, on every rank"
        )


class _Whole(DTensor):
    """It is gathered over the collection's ranks, so that those that hold nothing get it too."""

    _table: Table
    _peers: Peers

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        if placements is None or not all(each.is_replicate() for each in placements):
            return super().redistribute(device_mesh, placements, **options)
        own, peers = self.to_local(), self._peers
        whole, ranks = own.new_empty(self.shape), self._table.placement.ranks
        for rank in ranks if self.placements[0].is_shard() else ranks[:1]:
            ranges = self._table.shard_on(rank) or ()
            block = whole[tuple(slice(r.start, r.stop) for r in ranges[: whole.dim()])]
            if block.numel():
                sent = own.contiguous() if rank == peers.rank else block.new_empty(block.shape)
                peers.broadcast(sent, rank)
                block.copy_(sent)
        mesh = _mesh(_Mesh, whole.device, range(peers.size), peers)
        return DTensor.from_local(whole, mesh, [Replicate()])

    def _plain(self) -> DTensor:
        """An ordinary `DTensor`, which can be pickled and copied."""
        own = self.to_local()
        # A rank that is not in the mesh has an empty tensor even in place of a single number.
        own = own.new_zeros(()) if own.dim() > self.dim() else own
        return _from_local(DeviceMesh, own, self.dim(), self._table, self._peers)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> DTensor:
        return self._plain().clone()


def _mesh(kind: type, device: torch.device, ranks: Any, peers: Peers) -> DeviceMesh:
    numbers = [dist.get_global_rank(peers.group, rank) for rank in ranks]
    return _private.mesh_without_groups(kind, device.type, numbers)


def _placements(table: Table, axes: int) -> tuple[Any]:
    axis = table.cut_axis()
    return (Shard(axis) if axis is not None and axis < axes else Replicate(),)


def _from_local(kind: type, own: Tensor, axes: int, table: Table, peers: Peers) -> DTensor:
    shape = torch.Size((table.rows, table.width)[:axes])
    stride = torch.empty(shape, device="meta").stride()
    mesh = _mesh(kind, own.device, table.placement.ranks, peers)
    return DTensor.from_local(own, mesh, _placements(table, axes), shape=shape, stride=stride)


def of(own: Tensor, table: Table, peers: Peers) -> DTensor:
    whole = _from_local(_Mesh, own, own.dim(), table, peers)
    whole.__class__ = _Whole
    whole._table, whole._peers = table, peers
    return whole


def lies_as(given: DTensor, table: Table, peers: Peers) -> bool:
    """Whether a `DTensor` is cut as the table is, and over the same ranks."""
    ranks = [dist.get_global_rank(peers.group, rank) for rank in table.placement.ranks]
    is_cut_alike = given.placements == _placements(table, given.dim())
    return is_cut_alike and given.device_mesh.mesh.tolist() == ranks


def check_is_own(given: DTensor, table: Table, peers: Peers) -> None:
    """Refuses a `DTensor` whose local tensor is not this rank's shard."""
    if not lies_as(given, table, peers):
        raise ValueError(
            f"load_state_dict: table {table.name!r} was sharded in another way, or over other "
            "ranks; torch.distributed.checkpoint.load can change both"
        )
    mesh = _mesh(DeviceMesh, given.device, table.placement.ranks, peers)
    # A pickled mesh keeps the coordinate of the rank that saved it.
    saved, own = given.device_mesh.get_coordinate(), mesh.get_coordinate()
    is_copy = given.placements[0].is_replicate() and saved is not None
    if own is not None and not is_copy and (saved is None or list(saved) != list(own)):
        raise ValueError(
            f"load_state_dict: got another rank's shard of table {table.name!r}, as when one "
            "rank's state dict is loaded on all; save with torch.distributed.checkpoint, or gather "
            "the whole tables with get_model_state_dict and StateDictOptions(full_state_dict=True)"
        )
