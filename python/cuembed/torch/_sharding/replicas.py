"""Keeps the ranks' copies of the replicated tables equal.

Training changes them alike. An initializer with a seed for each rank does not, nor does a step that
one rank skips. So each forward pass compares a digest, and if that differs, one rank's copies win.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import Header, Peers

# If a table's version counter has not moved, the digest samples about this many of its numbers.
# That is cheap, and still catches an initializer that wrote through `.data`.
_SAMPLED = 1 << 20


class Replicas:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._versions: list[int] | None = None

    def digest(self, tables: Sequence[Tensor]) -> tuple[bool, Tensor]:
        """Whether any has been written since they were last equal, and a digest of their bits."""
        if self._peers.size == 1 or not tables:
            return False, torch.zeros((), dtype=torch.int64, device=self._peers.device)
        has_written = _versions_of(tables) != self._versions
        sums = []
        for table in tables:
            rows = table.detach()[:: 1 if has_written else 1 + table.numel() // _SAMPLED]
            bits = rows.view(torch.int16 if rows.element_size() == 2 else torch.int32)
            sums.append(bits.sum(1, dtype=bits.dtype))
        joined = torch.cat(sums).long()
        return has_written, (joined * torch.arange(1, len(joined) + 1, device=joined.device)).sum()

    def make_equal(self, tables: Sequence[Tensor], headers: Sequence[Header]) -> None:
        """If the copies differ, broadcasts those of the lowest rank that has written to its own."""
        if len({(header.has_written, header.replicas) for header in headers}) > 1:
            source = next((rank for rank, own in enumerate(headers) if own.has_written), 0)
            for table in tables:
                dist.broadcast(table.data, group=self._peers.group, group_src=source)
        self._versions = _versions_of(tables)


def _versions_of(tables: Sequence[Tensor]) -> list[int]:
    return [0 if table.is_inference() else table._version for table in tables]
