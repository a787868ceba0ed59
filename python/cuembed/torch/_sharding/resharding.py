"""Loads shards that the ranks saved each by itself, under another placement than the present."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .peers import Peers
from .placement import Placement, Table
from .shard import Shard, whole_module

# A shard travels in blocks of about this many numbers, which every rank receives.
_BLOCK = 2**24


def resharded(given: Sequence[tuple[Shard, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Each table's named tensors, with those of another placement cut as its shard is.

    If there are such tensors, all ranks of their collection must call this.
    """
    results = [dict(tensors) for _, tensors in given]
    entries: dict[Peers, list[tuple[Shard, dict[str, Any], str]]] = {}
    for (shard, _), tensors in zip(given, results, strict=True):
        names = [name for name in sorted(tensors) if hasattr(tensors[name], "to_local")]
        entries.setdefault(shard.peers, []).extend((shard, tensors, name) for name in names)
    for peers, own in entries.items():
        _reshard(peers, own)
    return results


def _reshard(peers: Peers, entries: list[tuple[Shard, dict[str, Any], str]]) -> None:
    saved = [_as_saved(shard, tensors[name]) for shard, tensors, name in entries]
    if not any(saved):
        return

    def check() -> None:
        for table, (shard, tensors, name) in zip(saved, entries, strict=True):
            Shard(table or shard.table, peers).own_shard(tensors[name])

    # A rank that raised alone would leave the others waiting for its rows.
    peers.on_all_ranks(check)
    for table, (shard, tensors, name) in zip(saved, entries, strict=True):
        if table is not None:
            tensors[name] = shard.as_whole(_exchange(shard, table, tensors[name]))


def _as_saved(shard: Shard, given: Any) -> Table | None:
    """The table as it lay in `given`, if that is another placement on the collection's ranks."""
    if shard.table.is_dynamic or whole_module().lies_as(given, shard.table, shard.peers):
        return None
    group, saved = dist.get_process_group_ranks(shard.peers.group), given.device_mesh.mesh
    if saved.dim() != 1 or not set(saved.tolist()) <= set(group):
        return None
    (cut,) = given.placements
    kind = "row_wise" if cut.is_shard(0) else "column_wise" if cut.is_shard(1) else "replicated"
    return shard.table._replace(placement=Placement(kind, map(group.index, saved.tolist())))


def _exchange(shard: Shard, saved: Table, given: Any) -> Tensor:
    """Has each holder of a saved shard send it to all, and keeps this rank's part of each."""
    peers, axes, local = shard.peers, given.dim(), given.to_local()
    wanted = (shard.rows, shard.columns)[:axes]
    own = local.new_empty([len(r) for r in wanted])
    holders = saved.placement.ranks
    for rank in holders if saved.cut_axis() is not None else holders[:1]:
        rows, columns = saved.shard_on(rank) or (range(0), range(0))
        step = max(1, _BLOCK // max(len(columns), 1))
        for first in range(0, len(rows) if axes else 1, step):
            held = (rows[first : first + step], columns)[:axes]
            block = torch.empty([len(r) for r in held], dtype=own.dtype, device=peers.device)
            if rank == peers.rank:
                block.copy_(local[first : first + step] if axes else local)
            peers.broadcast(block, rank)
            own[_shared(wanted, held)] = block[_shared(held, wanted)]
    return own


def _shared(ranges: Sequence[range], others: Sequence[range]) -> tuple[slice, ...]:
    """Where a block with these rows and columns holds what a block with the `others` has too."""
    pairs = zip(ranges, others, strict=True)
    return tuple(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in pairs)
