"""Channels whose owners pool: each returns a row for a bag only if it holds an entry of it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._lookup.calls import weights_gradient
from ..._lookup.features import offsets_of
from ..._lookup.gradients import Gradients, wide_type
from ..peers import Transfer
from ..topology import index_type
from .batch import upload
from .channel import Channel, Sent, Served, Sizes, Sorted, gather, stable_sort
from .entries import Entries


class BagsChannel(Channel):
    """A length travels doubled, and its lowest bit asks the receiver to return that bag's row."""

    def sort(self, entries: Entries, samples: int) -> Sorted:
        count = len(self.routes.all)
        routes, order = stable_sort(entries.routes, count)
        kind = index_type(count * samples + 1)
        bags = (entries.bags.index_select(0, order) % max(samples, 1)).to(kind)
        every_bag = torch.arange(count * samples + 1, dtype=kind, device=order.device)
        cuts = torch.searchsorted(bags.add_(routes, alpha=samples), every_bag, out_int32=True)
        lengths = cuts.diff().view(count, samples)
        asked = self._asked(lengths)
        counts = self.routes.by_rank(torch.stack([lengths, asked], 1).sum(2))
        ids = entries.ids.index_select(0, order).to(self.routes.index_type)
        return Sorted(entries, order, ids, asked.add_(lengths, alpha=2), counts)

    def send_ids(self, own: Sorted, sizes: Sizes) -> Sent:
        peers, size = self.peers, own.lengths.shape[1]
        ids = peers.send(own.ids, sizes.ids_out, sizes.ids_in)
        # A table set takes the same number of bags for each of its features.
        lacking = sizes.longest - size
        padded = nn.functional.pad(own.lengths, (0, lacking)) if lacking else own.lengths
        lengths = peers.send(padded, self.routes.counts, [len(self.own_pieces)] * peers.size)
        routes, samples = _flagged(own.lengths & 1, sum(sizes.rows_in))
        bags = samples.int().add_(self.routes.first_slots[routes], alpha=size)
        return Sent(own, sizes, ids, lengths, bags, torch.ones_like(bags))

    def serve(
        self, sent: Sent, weights: Tensor | None, out: Tensor, trains: bool
    ) -> tuple[Transfer, Served | None]:
        sizes, ids, lengths = sent.sizes, sent.ids.wait(), sent.lengths.wait()
        if weights is not None:
            arrived = self.peers.swap(weights.detach(), sizes.ids_out, sizes.ids_in)
            weights = arrived.requires_grad_(weights.requires_grad)
        pooled, served = out.new_empty(0, self.key.width), None
        if self.held:
            pooled, served = self.look_up(ids, offsets_of(lengths >> 1), weights, trains)
        rows = self._returned(pooled, lengths, sum(sizes.rows_out))
        return self.peers.send(rows, sizes.rows_out, sizes.rows_in, out), served

    def receive_gradient(
        self, sent: Sent, served: Served | None, grad: Tensor, needs_weights: bool
    ) -> tuple[Gradients | None, Tensor | None]:
        sizes, lengths = sent.sizes, sent.lengths.received
        grad = self._spread(grad, lengths).view(sizes.longest, len(lengths) * self.key.width)
        of_weights = None
        if needs_weights:
            own = grad.new_empty(0, dtype=wide_type(grad.dtype))
            if served is not None:
                own = weights_gradient(grad.to(own.dtype), self.tables, served.lookup)
            of_weights = self.peers.swap(own, sizes.ids_in, sizes.ids_out)
        if served is None or served.transposed is None:
            return None, of_weights
        return Gradients(grad, served.transposed), of_weights

    def _asked(self, lengths: Tensor) -> Tensor:
        """1 for each bag of each route whose row is to come back from there."""
        return lengths.clamp(max=1)

    def _returned(self, pooled: Tensor, lengths: Tensor, total: int) -> Tensor:
        """The rows that were asked for. `pooled` is sample-major, and `lengths` route-major."""
        routes, samples = _flagged(lengths & 1, total)
        return gather(pooled, routes.add(samples, alpha=len(lengths)))

    def _spread(self, grad: Tensor, lengths: Tensor) -> Tensor:
        """The gradient of `_returned`."""
        return gather(grad, _positions(lengths & 1).T.reshape(-1))


class RelayedChannel(BagsChannel):
    """For tables that are cut over whole machines, whose sums are added before they leave one.

    That is done by the *relay*: the rank that has the same place in the machine as the bag's rank
    has in its own. So a bag gets one row from a machine, and all its network cards share the work.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        local, rank, routes = self.machines.size, self.peers.rank, self.routes.all
        relays = {
            (r.rank // local, r.slot): n
            for n, r in enumerate(routes)
            if r.rank % local == rank % local
        }
        self._relays = upload([relays[r.rank // local, r.slot] for r in routes], self.peers.device)
        self._is_neighbour = [other // local == rank // local for other in range(self.peers.size)]

    def _asked(self, lengths: Tensor) -> Tensor:
        return torch.zeros_like(lengths).index_add_(0, self._relays, lengths).clamp_(max=1)

    def _returned(self, pooled: Tensor, lengths: Tensor, total: int) -> Tensor:
        parts = self._within_machine(gather(pooled, self._by_relay(_rows_of(lengths)).reshape(-1)))
        asked, local = self._asked_here(lengths), self.machines.size
        (positions,) = _flagged(asked, total)
        firsts = torch.arange(local, device=positions.device) * len(asked)
        return gather(parts, positions[:, None] + firsts, "sum")

    def _spread(self, grad: Tensor, lengths: Tensor) -> Tensor:
        positions = _positions(self._asked_here(lengths)).repeat(self.machines.size)
        copies = self._within_machine(gather(grad, positions))
        rows = self._by_relay(_rows_of(lengths)).reshape(-1)
        return gather(
            copies,
            torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device)),
        )

    def _by_relay(self, of_bags: Tensor) -> Tensor:
        """From the order of the senders to that of their relays."""
        machines, local = self.machines.number(), self.machines.size
        return of_bags.view(machines, local, of_bags.numel() // self.peers.size).transpose(0, 1)

    def _asked_here(self, lengths: Tensor) -> Tensor:
        return (self._by_relay(lengths)[self.peers.rank % self.machines.size] & 1).reshape(-1)

    def _within_machine(self, rows: Tensor) -> Tensor:
        sizes = [len(rows) // self.machines.size * own for own in self._is_neighbour]
        return self.peers.swap(rows, sizes, sizes)


def _rows_of(lengths: Tensor) -> Tensor:
    """Where each bag's result lies in a table set's output, taken as rows of one width."""
    routes, size = lengths.shape
    return torch.arange(routes * size, device=lengths.device).view(size, routes).T.contiguous()


def _flagged(flags: Tensor, total: int) -> tuple[Tensor, ...]:
    """`nonzero` along each axis, without a wait for the GPU."""
    if total == 0:
        return (flags.new_empty(0, dtype=torch.int64),) * flags.dim()
    return flags.nonzero_static(size=total).unbind(1)


def _positions(flags: Tensor) -> Tensor:
    """The number of each flag among those that are set, and -1 for the others."""
    return flags.reshape(-1).cumsum(0).view_as(flags).mul_(flags).sub_(1)
