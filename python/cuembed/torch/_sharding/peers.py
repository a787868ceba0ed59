"""The ranks of a collection, and the collectives between them."""

import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from itertools import groupby
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._tables.attached import Attachment

# The numbers in a header. It has the same size in all calls of all collections.
_HEADER_SIZE = 48
_Made = TypeVar("_Made")


class Phase(IntEnum):
    """The kinds of call that have collectives."""

    FORWARD = 0
    BACKWARD = 1
    CLIPPING = 2
    UNSCALING = 3
    PREFETCH = 4


class Headers(NamedTuple):
    """What the ranks have told each other, with a row for each rank."""

    # What each has told all.
    facts: Any
    # What this rank has told each, and what each has told this one.
    sent: Any
    received: Any


class Transfer(NamedTuple):
    """An all-to-all that may still be under way."""

    received: Tensor
    peers: "Peers"
    work: Any

    def wait(self) -> Tensor:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.peers.run(self.work.wait)
        return self.received


class Peers(Attachment):
    def __init__(self, name: str, group: Any) -> None:
        """`name` is that of the collection's class."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{name}: call torch.distributed.init_process_group first")
        self.name, self.group = name, dist.group.WORLD if group is None else group
        self.rank = dist.get_rank(self.group)
        if self.rank < 0:
            raise ValueError(f"{name}: this process is not in process_group")
        self.size = dist.get_world_size(self.group)
        # The collection sets both, once all ranks have constructed it.
        self.device, self.collection = torch.device("cpu"), 0
        self.batches = 0
        # To other ranks, in all-to-alls and, counted as a ring, in all-reduces.
        self.bytes_sent = 0.0

    def is_alone(self) -> bool:
        return self.size == 1

    def run(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return collective(*arguments, **options)
        except RuntimeError as error:
            # gloo has no class of its own for a lost connection, but names itself.
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise RuntimeError(
                f"{self.name}: rank {self.rank} could not reach the others, most likely because "
                f"one has died. Restart all ranks from the last checkpoint. The cause: {error}"
            ) from error

    def gather(self, own: object) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        # PyTorch sends objects through the current device.
        with self._on_device():
            self.run(dist.all_gather_object, everyone, own, self.group)
        return everyone

    def on_all_ranks(self, work: Callable[[], _Made]) -> list[_Made]:
        """What `work` returns on each rank. If it raises on one, this raises on all."""
        error, made = None, None
        try:
            made = work()
        except Exception as caught:
            error = caught
        messages, results = zip(*self.gather((describe(error), made)), strict=True)
        if any(messages):
            raise_shared(messages, error)
        return list(results)

    def ranks_per_machine(self) -> int:
        """By the host names. If the machines differ in size, each rank counts as one."""
        sizes = {len(list(ranks)) for _, ranks in groupby(self.gather(socket.gethostname()))}
        return sizes.pop() if len(sizes) == 1 else 1

    def send(
        self, sent: Tensor, sent_sizes: list[int], sizes: list[int], out: Tensor | None = None
    ) -> Transfer:
        """Begins an all-to-all along the first axis, which brings `sizes[rank]` from each rank."""
        out = sent.new_empty(sum(sizes), *sent.shape[1:]) if out is None else out
        self.bytes_sent += sent.nbytes * (1 - sent_sizes[self.rank] / max(len(sent), 1))
        work = self.run(dist.all_to_all_single, out, sent, sizes, sent_sizes, self.group, True)
        return Transfer(out, self, work)

    def swap(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        return self.send(sent, sent_sizes, sizes).wait()

    def add_up(self, own: Tensor) -> Transfer:
        """Begins an all-reduce, in place."""
        self.bytes_sent += 2 * own.nbytes * (1 - 1 / self.size)
        return Transfer(own, self, self.run(dist.all_reduce, own, group=self.group, async_op=True))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if not self.is_alone():
            self.run(dist.broadcast, tensor, group=self.group, group_src=source)

    def norms(self, own: Tensor) -> Tensor:
        """Gathers the norm of every rank, in order."""
        self.begin(Phase.CLIPPING, self.batches)
        return self.swap(own.repeat(self.size), [1] * self.size, [1] * self.size)

    def any_overflow(self, found: Tensor) -> None:
        """Sets `found` on all ranks if it is set on any."""
        self.begin(Phase.UNSCALING, self.batches)
        self.run(dist.all_reduce, found, dist.ReduceOp.MAX, self.group)

    def begin(
        self,
        phase: Phase,
        batch_number: int,
        error: Exception | None = None,
        facts: Sequence[int] = (),
        counts: Tensor | None = None,
    ) -> Headers:
        """Exchanges a header. All ranks raise if they are in different calls, or one has failed.

        Every call begins with this. So ranks that are out of step neither wait for ever nor take
        one call's numbers for another's.

        Args:
            counts: `[ranks, any]`, on the device. Each rank gets its row.
        """
        own = [phase, self.collection, batch_number, error is not None, *facts]
        on_host, room = np.zeros((self.size, _HEADER_SIZE), np.int64), _HEADER_SIZE - len(own)
        on_host[:, : len(own)] = own
        sent = torch.from_numpy(on_host).to(self.device)
        width = 0 if counts is None else counts.shape[1]
        if counts is not None:
            sent[:, len(own) : len(own) + width] = counts[:, :room]
        both = self._swap_rows(sent)
        calls = both[1, :, :3]
        if len(differing := (calls != calls[0]).any(1).nonzero()[0]):
            raise RuntimeError(
                f"{self.name}: the ranks are out of step: rank 0 is in {_call_of(*calls[0])}, but "
                f"rank {differing[0]} in {_call_of(*calls[differing[0]])}. This call has changed "
                "nothing; every rank must make the same calls, in the same order"
            )
        if both[1, :, 3].any():
            raise_shared(self.gather(describe(error)), error)
        if counts is not None and width > room:
            both = np.concatenate([both, self._swap_rows(counts[:, room:].contiguous())], axis=2)
        return Headers(both[1, :, 4 : len(own)], *both[:, :, len(own) : len(own) + width])

    def _swap_rows(self, sent: Tensor) -> Any:
        """What has been sent and what has been received, on the host."""
        ones = [1] * self.size
        return torch.stack([sent, self.swap(sent, ones, ones)]).cpu().numpy()

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _call_of(phase: int, collection: int, batch_number: int) -> str:
    return f"{Phase(phase).name.lower()} for batch {batch_number} of collection {collection}"


def describe(error: Exception | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"


def raise_shared(messages: Sequence[str | None], own: Exception | None) -> NoReturn:
    if own is not None:
        raise own
    rank = next(rank for rank, message in enumerate(messages) if message is not None)
    raise RuntimeError(f"rank {rank} failed with {messages[rank]}")
