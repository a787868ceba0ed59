"""Channels that send each distinct id once, and get its row back."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...._ops.jagged import bag_ids
from ..._lookup.calls import look_up
from ..._lookup.features import offsets_of
from ..._lookup.gradients import Gradients
from ..peers import Transfer
from ..topology import index_type
from .batch import upload
from .channel import Channel, Sent, Served, Sizes, Sorted, stable_sort
from .entries import Entries


class RowsChannel(Channel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        routes = self.routes
        # The shards are laid end to end, so that one sort serves them all.
        firsts = [0, *accumulate(routes.slots[r.slot].piece.shard_rows() for r in routes.all)]
        self._num_keys = firsts[-1]
        self._firsts = upload(firsts, self.peers.device, index_type(firsts[-1] + 1))

    def sort(self, entries: Entries, samples: int) -> Sorted:
        order, ids, runs, cuts = self._distinct(entries)
        lengths = cuts.diff()
        counts = self.routes.by_rank(lengths)[:, None].expand(-1, 2)
        ids, lengths = ids.to(self.routes.index_type), lengths.int()
        return Sorted(entries, order, ids, lengths, counts, runs.int())

    def send_ids(self, own: Sorted, sizes: Sizes) -> Sent:
        peers = self.peers
        ids = peers.send(own.ids, sizes.ids_out, sizes.ids_in)
        lengths = peers.send(own.lengths, self.routes.counts, [len(self.own_pieces)] * peers.size)
        return self._sent(own, sizes, ids, lengths)

    def serve(
        self, sent: Sent, weights: Tensor | None, out: Tensor, trains: bool
    ) -> tuple[Transfer, Served | None]:
        ids, lengths = sent.ids.wait(), sent.lengths.wait()
        rows, served = out.new_empty(0, self.key.width), None
        if self.held:
            rows, served = self.look_up(ids, offsets_of(lengths), None, trains)
        return self._return(rows, sent.sizes, out), served

    def receive_gradient(
        self, sent: Sent, served: Served | None, grad: Tensor, needs_weights: bool
    ) -> tuple[Gradients | None, None]:
        if served is None or served.transposed is None:
            return None, None
        return Gradients(grad, served.transposed), None

    def _distinct(self, entries: Entries) -> tuple[Tensor, ...]:
        return _distinct(entries.ids, entries.routes, self._firsts, self._num_keys)

    def _sent(self, own: Sorted, sizes: Sizes, ids: Transfer, lengths: Transfer) -> Sent:
        return Sent(own, sizes, ids, lengths, own.entries.bags.index_select(0, own.order), own.runs)

    def _return(self, rows: Tensor, sizes: Sizes, out: Tensor) -> Transfer:
        return self.peers.send(rows, sizes.rows_out, sizes.rows_in, out)


class RawRowsChannel(RowsChannel):
    """For dynamic tables."""

    def find_present(self, sent: Sent, served: Served | None) -> Tensor | None:
        if self.key.pooling == "sum":
            return None
        ids = sent.ids.received
        present = torch.empty_like(ids, dtype=torch.uint8)
        if served is not None:
            # A row of zeros may be a real one. Times NaN, only an absent id's is still zeros.
            weights = torch.full_like(ids, math.nan, dtype=torch.float32)
            lookup = served.lookup._replace(weights=weights, admitting=None)
            present.copy_(look_up(self.tables, lookup)[0][:, 0].isnan())
        return self.peers.swap(present, sent.sizes.rows_out, sent.sizes.rows_in).bool()

    def _distinct(self, entries: Entries) -> tuple[Tensor, ...]:
        # A raw id leaves no bit for its route, so the ids are numbered first.
        raw_ids, numbers = entries.ids.unique(return_inverse=True)
        count, routes = max(len(raw_ids), 1), len(self.routes.all)
        firsts = torch.arange(routes + 1, device=numbers.device) * count
        order, numbers, *rest = _distinct(numbers, entries.routes, firsts, routes * count)
        return order, raw_ids[numbers], *rest


def _distinct(ids: Tensor, routes: Tensor, firsts: Tensor, num_keys: int) -> tuple[Tensor, ...]:
    """The entries' order, each route's distinct ids, their counts, and where each route's start."""
    keys, order = stable_sort(firsts.index_select(0, routes).add_(ids), num_keys)
    keys, runs = keys.to(firsts.dtype).unique_consecutive(return_counts=True)
    cuts = torch.searchsorted(keys, firsts)
    return order, keys - firsts[bag_ids(cuts, total=len(keys))], runs, cuts
