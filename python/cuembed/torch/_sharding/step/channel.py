"""What all channels have: the steps of a batch, and the lookup on the tables' owner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._ops.forward import forward
from ...._ops.transpose import transpose
from ...._types import Mode
from ..._autograd.dispatch import run
from ..._lookup.awaited import Awaited
from ..._lookup.calls import Lookup, TransposedLookup, look_up
from ..._lookup.gradients import Gradients, wide_type
from ..._private import version_counter
from ..._tables.sets import BoundSet, bind
from ..peers import Peers, Transfer
from ..topology import ChannelKey, Machines
from .batch import upload
from .entries import Entries
from .routes import Piece, Routes, Slot

# `transpose` takes fewer rows than this.
_MOST_KEYS = 2**32 - 1


class Sorted(NamedTuple):
    """A batch's entries in the order in which they leave."""

    entries: Entries
    order: Tensor
    # What is sent: the ids, and the lengths by which the owners cut them.
    ids: Tensor
    lengths: Tensor
    # For each rank, the ids that it gets and the rows that it returns.
    counts: Tensor
    # If rows are returned, the number of entries of each distinct id.
    runs: Tensor | None = None


class Sizes(NamedTuple):
    """What each rank is sent and what each sends, in a forward pass."""

    ids_out: list[int]
    ids_in: list[int]
    rows_out: list[int]
    rows_in: list[int]
    # The samples of the rank that has the most.
    longest: int


class Sent(NamedTuple):
    """A batch whose ids are on their way."""

    sorted: Sorted
    sizes: Sizes
    ids: Transfer
    lengths: Transfer
    # The rows that will come back are added to these bags, each to as many as its `runs`.
    bags: Tensor
    runs: Tensor


class Served(NamedTuple):
    """What an owner keeps of its lookup for backward."""

    lookup: Lookup
    transposed: TransposedLookup | None
    # The sum of the tables' version counters, if the weights' gradient will read their rows.
    version: int | None
    awaited: Awaited | None


class Channel(ABC):
    """`tables` has every table of the collection."""

    def __init__(
        self,
        key: ChannelKey,
        slots: Sequence[Slot],
        tables: Sequence[Tensor],
        peers: Peers,
        machines: Machines,
    ) -> None:
        self.key, self.peers, self.machines = key, peers, machines
        self.returns_rows = key.way in ("rows", "replicated")
        self.routes = Routes(slots, self.returns_rows, peers)
        self.gradient_type = wide_type(key.dtype) if self.returns_rows else key.dtype
        self.numbers = sorted({slot.piece.number for slot in slots})
        self.own_pieces = self.routes.pieces_on(peers.rank)
        # The numbers of the tables in this rank's table set.
        self.held = sorted({piece.number for piece in self.own_pieces})
        self.tables = tuple(tables[number] for number in self.held)
        # For each slot, whether it is a mean that the rank which brought the bag must divide.
        self.divides = [self._divides(slot.piece) for slot in slots]
        self._divided = (
            upload(self.divides, peers.device, torch.bool) if any(self.divides) else None
        )
        self._bound: BoundSet | None = None
        # The indices in `tables` of the dynamic ones that take in the present batch's new ids.
        self.admitting: tuple[int, ...] | None = None

    @abstractmethod
    def sort(self, entries: Entries, samples: int) -> Sorted: ...

    @abstractmethod
    def send_ids(self, own: Sorted, sizes: Sizes) -> Sent: ...

    @abstractmethod
    def serve(
        self, sent: Sent, weights: Tensor | None, out: Tensor, trains: bool
    ) -> tuple[Transfer, Served | None]:
        """Looks up what has arrived, and begins to return the rows to each rank's `out`."""

    def find_present(self, sent: Sent, served: Served | None) -> Tensor | None:
        """Which of the returned rows exist, if the others must be left out of their bags."""
        return None

    def send_gradient(self, sent: Sent, grad: Tensor) -> Transfer:
        return self.peers.send(grad, sent.sizes.rows_in, sent.sizes.rows_out)

    @abstractmethod
    def receive_gradient(
        self, sent: Sent, served: Served | None, grad: Tensor, needs_weights: bool
    ) -> tuple[Gradients | None, Tensor | None]:
        """The gradient of this rank's tables summed over the ranks, and that of its weights."""

    def weights_of(self, own: Sorted, weights: Tensor, totals: Tensor | None) -> Tensor:
        """The weights in the order of `own`, and for a mean divided by their bag's total."""
        picked = _pick(weights, own.entries.sources[own.order])
        if totals is None or self._divided is None:
            return picked
        totals = totals[self.routes.features].to(weights.dtype)
        totals = _pick(
            totals.where(self._divided[:, None], 1).view(-1), own.entries.bags[own.order]
        )
        is_zero = totals == 0
        return picked.masked_fill(is_zero, 0) / totals.masked_fill(is_zero, 1)

    def table_set(self) -> BoundSet:
        """It has a feature for each route of each sender, so ids are looked up as they arrive."""
        if self._bound is None or not self._bound.still_are(self.tables):
            places = {number: place for place, number in enumerate(self.held)}
            senders = 1 if self.key.way == "replicated" else self.peers.size
            features = [places[piece.number] for piece in self.own_pieces] * senders
            modes = list(map(self._owners_mode, self.own_pieces)) * senders
            self._bound = bind(self.tables, features, " ".join(modes))
        return self._bound

    def look_up(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, trains: bool
    ) -> tuple[Tensor, Served]:
        table_set = self.table_set()
        needs_rows = weights is not None and weights.requires_grad
        lookup = Lookup(
            ids, offsets, weights, table_set.modes, features=table_set, admitting=self.admitting
        )
        out, transposed = look_up(self.tables, lookup, trains, self.key.dtype)
        awaited = Awaited(transposed) if self.admitting else None
        served = Served(lookup, transposed, self.version() if needs_rows else None, awaited)
        return out.view(-1, self.key.width), served

    def version(self) -> int:
        if self.key.is_dynamic:
            return sum(table._table_version() for table in self.tables)
        return sum(map(version_counter.__get__, self.tables))

    def _divides(self, piece: Piece) -> bool:
        is_split = self.returns_rows or len(piece.owners) > 1
        return piece.table.mode == "mean" and is_split and self.key.pooling == "sum"

    def _owners_mode(self, piece: Piece) -> str:
        if self.returns_rows:
            return "concat"
        return "sum" if self._divides(piece) else piece.table.mode


def _pick(numbers: Tensor, positions: Tensor) -> Tensor:
    """`numbers[positions]`, whose gradient is summed in a fixed order."""
    return run([numbers[:, None]], Lookup(positions, None, None, "concat")).view(-1)


def gather(rows: Tensor, positions: Tensor, mode: Mode = "concat") -> Tensor:
    """`rows[positions]`, with zeros for -1."""
    return forward(rows, positions, mode=mode, padding_idx=-1, nan_if_bad=False)


def stable_sort(keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """The sorted keys, which are below `bound`, and where each was."""
    if bound >= _MOST_KEYS:
        return keys.sort(stable=True)
    # The transpose sorts on only the bits that the keys have.
    return transpose(keys, num_rows=bound, mode="concat").to_coo()[:2]
