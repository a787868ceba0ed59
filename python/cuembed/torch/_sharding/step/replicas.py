"""The channel of the replicated tables, in which every rank is its own owner.

Training changes the copies alike. An initializer with a seed for each rank does not, nor does a
step that one rank skips. So each forward pass compares a digest, and if that differs, one rank's
copies win.
"""

from typing import Any

import torch
from torch import Tensor

from ...._ops.jagged import bag_ids
from ..._lookup.calls import Lookup, look_up, transpose_lookup
from ..._lookup.features import offsets_of
from ..._lookup.gradients import Gradients
from ..peers import Transfer
from .batch import upload
from .channel import Sent, Served, Sizes, Sorted
from .rows import RowsChannel

# If no table's version counter has moved, the digest samples about this many numbers. That is
# cheap, and still catches an initializer that wrote through `.data`.
_SAMPLED = 1 << 20


class ReplicasChannel(RowsChannel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        device, rows = self.peers.device, [piece.table.rows for piece in self.own_pieces]
        step = 1 + sum(rows) * self.key.width // _SAMPLED
        self._every_row, self._some_rows = (
            (
                torch.cat([torch.arange(0, n, every, device=device) for n in rows]),
                offsets_of(upload([len(range(0, n, every)) for n in rows], device)),
            )
            for every in (1, step)
        )
        self._version: int | None = None

    def digest(self) -> tuple[bool, Tensor]:
        """Whether any has been written since they were last equal, and a digest of their bits."""
        has_written = self._present_version() != self._version
        rows = look_up(
            self.tables, self._lookup(*self._every_row if has_written else self._some_rows)
        )[0]
        bits = rows.view(torch.int16 if rows.element_size() == 2 else torch.int32)
        sums = bits.sum(1, dtype=bits.dtype).long()
        return has_written, (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum()

    def make_equal(self, source: int | None) -> None:
        """Broadcasts that rank's copies. Without one, they have been found equal."""
        for table in () if source is None else self.tables:
            self.peers.broadcast(table.data, source or 0)
        self._version = self._present_version()

    def send_ids(self, own: Sorted, sizes: Sizes) -> Sent:
        return self._sent(
            own, sizes, *(Transfer(x, self.peers, None) for x in (own.ids, own.lengths))
        )

    def serve(
        self, sent: Sent, weights: Tensor | None, out: Tensor, trains: bool
    ) -> tuple[Transfer, Served | None]:
        # The gradient has the rows that any rank has named, so this lookup needs no transpose.
        return super().serve(sent, weights, out, False)

    def send_gradient(self, sent: Sent, grad: Tensor) -> Transfer:
        own, firsts = sent.sorted, self._every_row[1]
        rows = firsts[bag_ids(offsets_of(own.lengths), total=len(grad))] + own.ids
        flat = grad.new_zeros(len(self._every_row[0]) * (self.key.width + 1))
        sums, named = self._split(flat)
        sums.index_copy_(0, rows, grad)
        named.index_fill_(0, rows, 1)
        return self.peers.add_up(flat)

    def receive_gradient(
        self, sent: Sent, served: Served | None, grad: Tensor, needs_weights: bool
    ) -> tuple[Gradients | None, None]:
        (sums, named), (ids, offsets) = self._split(grad), self._every_row
        lookup = self._lookup(ids.where(named > 0, -1), offsets)._replace(padding_idx=-1)
        return Gradients(sums, transpose_lookup(self.tables, 0, lookup)), None

    def _return(self, rows: Tensor, sizes: Sizes, out: Tensor) -> Transfer:
        return Transfer(out.copy_(rows), self.peers, None)

    def _split(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """A named row's gradient may be zero, so the ranks that name each row are counted too."""
        rows, width = len(self._every_row[0]), self.key.width
        return flat[: rows * width].view(rows, width), flat[rows * width :]

    def _lookup(self, ids: Tensor, offsets: Tensor) -> Lookup:
        table_set = self.table_set()
        return Lookup(ids, offsets, None, table_set.modes, features=table_set)

    def _present_version(self) -> int:
        return 0 if self.tables[0].is_inference() else self.version()
