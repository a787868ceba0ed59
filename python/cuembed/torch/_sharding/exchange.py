"""The collectives that take a batch to the ranks that look it up."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._lookup.features import offsets_of
from .._tables.attached import Attachment
from .buckets import NAME, spans


class Phase(IntEnum):
    """The kinds of call that have collectives."""

    FORWARD = 0
    BACKWARD = 1
    CLIPPING = 2
    UNSCALING = 3


class Header(NamedTuple):
    """What a rank tells another before it sends anything of a size that varies.

    Every call begins with one, so ranks that are in different calls find that out, and neither
    wait for ever nor take one call's numbers for another's.
    """

    phase: int = Phase.FORWARD
    # Which collection of the process this is, and which of its forward passes.
    collection: int = 0
    batch_number: int = 0
    has_failed: int = 0
    # A digest of which tables will get a gradient.
    training: int = 0
    batch: int = 0
    has_weights: int = 0
    weights_need_grad: int = 0
    # Whether a replicated table has been written since the last pass, and a digest of them all.
    has_written: int = 0
    replicas: int = 0
    # How many indices the receiving rank will get.
    indices: int = 0


class Peers(Attachment):
    """The ranks of a collection, and the collectives between them."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{NAME}: call torch.distributed.init_process_group first")
        self.group = dist.group.WORLD if group is None else group
        self.rank = dist.get_rank(self.group)
        if self.rank < 0:
            raise ValueError(f"{NAME}: this process is not in process_group")
        self.size = dist.get_world_size(self.group)
        # The collection sets both, once all ranks have constructed it.
        self.device, self.collection = torch.device("cpu"), 0
        self.batches = 0

    def gather(self, own: object) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        # PyTorch sends objects through the current device.
        with self._on_device():
            dist.all_gather_object(everyone, own, self.group)
        return everyone

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def swap(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """An all-to-all of flat tensors, which brings `sizes[rank]` numbers from each rank."""
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(
            received, sent.reshape(-1), list(sizes), list(sent_sizes), self.group
        )
        return received

    def add_up(self, own: Tensor) -> None:
        """An all-reduce, in place."""
        dist.all_reduce(own, group=self.group)

    def check_in_step(self, phase: Phase, batch_number: int) -> None:
        """Raises on all ranks unless they are in the same call."""
        header = Header(phase, self.collection, batch_number)
        self._exchange(torch.tensor(header, device=self.device).repeat(self.size, 1))

    def norms(self, own: Tensor) -> Tensor:
        """Gathers the norm of every rank, in order."""
        self.check_in_step(Phase.CLIPPING, self.batches)
        return self.swap(own.repeat(self.size), [1] * self.size, [1] * self.size)

    def any_overflow(self, found: Tensor) -> None:
        """Sets `found` on all ranks if it is set on any."""
        self.check_in_step(Phase.UNSCALING, self.batches)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)

    def _exchange(self, sent: Tensor) -> tuple[list[int], list[Header]]:
        each = [sent.shape[1]] * self.size
        rows = torch.cat([sent, self.swap(sent, each, each).view_as(sent)]).tolist()
        headers = [Header(*row) for row in rows[self.size :]]
        for rank, header in enumerate(headers):
            if header[:3] != headers[0][:3]:
                raise RuntimeError(
                    f"{NAME}: the ranks are out of step: rank 0 is in {_call_of(headers[0])}, but "
                    f"rank {rank} in {_call_of(header)}. This call has changed nothing; every rank "
                    "must run the same forward and backward passes, in the same order"
                )
        return [row[-1] for row in rows[: self.size]], headers

    def begin_forward(
        self, own: Header, replicas: Tensor, counts: Tensor, error: Exception | None
    ) -> tuple[list[int], list[Header]]:
        """Tells each rank how many indices it gets. Raises on all ranks if one has an `error`.

        Returns:
            `counts` on the host, and each rank's header.
        """
        own = own._replace(
            collection=self.collection, batch_number=self.batches + 1, has_failed=error is not None
        )
        sent = counts.new_tensor(own).repeat(self.size, 1)
        sent[:, -2], sent[:, -1] = replicas, counts
        own_counts, headers = self._exchange(sent)
        if any(header.has_failed for header in headers):
            raise_shared(self.gather(describe(error)), error)
        if len({header.training for header in headers}) > 1:
            raise RuntimeError(
                f"{NAME}: the ranks disagree on which tables need a gradient; grad mode and "
                "requires_grad must be the same on all"
            )
        self.batches += 1
        return own_counts, headers


def _call_of(header: Header) -> str:
    phase = Phase(header.phase).name.lower()
    return f"{phase} for batch {header.batch_number} of collection {header.collection}"


def describe(error: Exception | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"


def raise_shared(messages: Sequence[str | None], own: Exception | None) -> NoReturn:
    if own is not None:
        raise own
    rank = next(rank for rank, message in enumerate(messages) if message is not None)
    raise RuntimeError(f"rank {rank} failed with {messages[rank]}")


class Traffic(NamedTuple):
    """The sizes of one batch's exchanges, by rank. Backward sends the same the other way."""

    peers: Peers
    indices_out: list[int]
    indices_in: list[int]
    results_out: list[int]
    results_in: list[int]


class Arrived(NamedTuple):
    """All ranks' bags for this one, as one batch with the ranks' samples one after another."""

    indices: Tensor
    offsets: Tensor
    # The position of each index among those that were received.
    order: Tensor


def join_batches(indices: Tensor, lengths: Tensor, routes: int, batches: Sequence[int]) -> Arrived:
    """What was received lies rank by rank, and a table set takes it feature by feature."""
    by_rank = lengths.split([routes * batch for batch in batches])
    joined = torch.cat([p.view(routes, b) for p, b in zip(by_rank, batches, strict=True)], dim=1)
    offsets = offsets_of(joined)
    firsts = torch.arange(routes, device=offsets.device)[:, None] * joined.shape[1]
    sizes = offsets[firsts + offsets.new_tensor([0, *accumulate(batches)])].diff()
    starts = offsets_of(sizes.T)[:-1].view(len(batches), routes).T
    order = spans(starts.flatten(), sizes.flatten(), len(indices))
    return Arrived(indices[order], offsets, order)
