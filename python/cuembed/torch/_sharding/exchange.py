"""The collectives that take a batch to the ranks that look it up."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._features import offsets_of
from .buckets import NAME, spans


class Header(NamedTuple):
    """What a rank tells another before it sends anything of a size that varies."""

    has_failed: int = 0
    # A digest of which tables will get a gradient.
    training: int = 0
    batch: int = 0
    has_weights: int = 0
    weights_need_grad: int = 0
    indices: int = 0


class Peers:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{NAME}: call torch.distributed.init_process_group first")
        self.group = dist.group.WORLD if group is None else group
        self.rank = dist.get_rank(self.group)
        if self.rank < 0:
            raise ValueError(f"{NAME}: this process is not in process_group")
        self.size = dist.get_world_size(self.group)

    def gather(self, own: object) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, own, self.group)
        return everyone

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

    def greet(
        self, own: Header, counts: Tensor, error: Exception | None
    ) -> tuple[list[int], list[Header]]:
        """Tells each rank how many indices it gets. Raises on all ranks if one has an `error`.

        Returns:
            `counts` on the host, and each rank's header.
        """
        sent = counts.new_tensor(own._replace(has_failed=error is not None)).repeat(self.size, 1)
        sent[:, -1] = counts
        each = [len(own)] * self.size
        rows = torch.cat([sent, self.swap(sent, each, each).view_as(sent)]).tolist()
        headers = [Header(*row) for row in rows[self.size :]]
        if any(header.has_failed for header in headers):
            raise_shared(self.gather(describe(error)), error)
        if len({header.training for header in headers}) > 1:
            raise RuntimeError(
                f"{NAME}: the ranks disagree on which tables need a gradient; grad mode and "
                "requires_grad must be the same on all"
            )
        return [row[-1] for row in rows[: self.size]], headers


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
    # The place of each index among those that were received.
    order: Tensor


def join_batches(indices: Tensor, lengths: Tensor, routes: int, batches: Sequence[int]) -> Arrived:
    """What was received lies rank by rank, and a set of tables takes it feature by feature."""
    parts = lengths.split([routes * batch for batch in batches])
    joined = torch.cat([p.view(routes, b) for p, b in zip(parts, batches, strict=True)], dim=1)
    offsets = offsets_of(joined)
    firsts = torch.arange(routes, device=offsets.device)[:, None] * joined.shape[1]
    sizes = offsets[firsts + offsets.new_tensor([0, *accumulate(batches)])].diff()
    starts = offsets_of(sizes.T)[:-1].view(len(batches), routes).T
    order = spans(starts.flatten(), sizes.flatten(), len(indices))
    return Arrived(indices[order], offsets, order)
