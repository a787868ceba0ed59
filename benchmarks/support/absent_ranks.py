"""One rank of a sharded collection at a time, with prepared answers in place of the others."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from cuembed.torch import KeyedBags, ShardingPlan, Topology
from cuembed.torch._sharding import base
from cuembed.torch._sharding.peers import Headers, Peers, Phase, Transfer
from cuembed.torch._sharding.step.batch import Reader
from cuembed.torch._sharding.step.pipeline import Pipeline


class AbsentPeers(Peers):
    """Answers the collectives of a step, and counts their bytes.

    Without `senders` it only notes what it sends. With them, ids and lengths are what those have
    sent to this rank. Rows and gradients from other ranks are zeros, until `is_checked`.
    """

    def __init__(self, rank: int, size: int, senders: Sequence["AbsentPeers"] = ()) -> None:
        self.name, self.rank, self.size, self._senders = "absent", rank, size, senders
        self.collection = self.batches = 0
        self.device, self.is_checked = torch.device("cpu"), False
        self._answers: dict[int, Tensor] = {}
        self.pieces: list[Sequence[Tensor]] = []
        self._heard = np.array([own.told[rank] for own in senders])
        self.new_step()

    def new_step(self) -> None:
        # For each all-to-all, the bytes to each rank. And the bytes of each all-reduce.
        self.traffic: list[Any] = []
        self.sums: list[int] = []

    def gather(self, own: object) -> list[Any]:
        return [own] * self.size

    def begin(self, phase: Phase, *arguments: Any) -> Headers:
        headers = super().begin(phase, *arguments)
        if not self._senders:
            self.told = headers.sent
        elif phase is Phase.FORWARD:
            headers.received[:, :-1] = self._heard[:, :-1]
        return headers

    def _swap_rows(self, sent: Tensor) -> Any:
        self.traffic.append(np.full(self.size, sent[0].nbytes))
        return torch.stack([sent, sent.clone()]).cpu().numpy()

    def send(
        self, sent: Tensor, sent_sizes: list[int], sizes: list[int], out: Tensor | None = None
    ) -> Transfer:
        turn = len(self.traffic)
        self.traffic.append(np.array(sent_sizes) * math.prod(sent.shape[1:]) * sent.itemsize)
        if not self._senders:
            self.pieces.append(sent.split(sent_sizes))
            return Transfer(sent, self, None)
        if out is None:
            if turn not in self._answers:
                self._answers[turn] = self._answer(turn, sent, sum(sizes))
            out = self._answers[turn]
        elif not self.is_checked:
            out.zero_()
        # A rank's part for itself is the real one, which NCCL copies too.
        first, own_first, count = (
            sum(sizes[: self.rank]),
            sum(sent_sizes[: self.rank]),
            sizes[self.rank],
        )
        out[first : first + count] = sent[own_first : own_first + count]
        return Transfer(out, self, None)

    def add_up(self, own: Tensor) -> Transfer:
        self.sums.append(own.nbytes)
        return Transfer(own, self, None)

    def end_check(self) -> None:
        self.is_checked = True
        for own in self._answers.values():
            if own.is_floating_point():
                own.uniform_(-1, 1)

    def forget_answers(self) -> None:
        self._answers.clear()

    def _answer(self, turn: int, sent: Tensor, count: int) -> Tensor:
        if sent.is_floating_point():
            return sent.new_zeros(count, *sent.shape[1:])
        return torch.cat([own.pieces[turn - 1][self.rank] for own in self._senders])


def note_ids(plan: ShardingPlan, batches: Sequence[KeyedBags]) -> list[AbsentPeers]:
    """What each rank sends for its batch. That needs none of the tables' rows."""
    senders, device = [], batches[0].device()
    empty = {name: torch.empty(0, 1, dtype=plan._model.dtype, device=device) for name in plan}
    for rank, batch in enumerate(batches):
        peers, reader = AbsentPeers(rank, len(batches)), Reader("absent", batch.keys(), None)
        peers.device, tables = device, list(plan._tables.values())
        pipeline = Pipeline(tables, empty, plan._features, peers, plan._model.machines, reader)
        pipeline.prefetch(partial(reader.unpack, batch, device))
        senders.append(peers)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return senders


def build(kind: Any, plan: ShardingPlan, peers: AbsentPeers, **options: Any) -> Any:
    """The collection of that rank."""
    shapes = {name: (table.rows, table.width) for name, table in plan._tables.items()}
    with mock.patch.object(base, "Peers", lambda *_: peers):
        return kind(shapes, placement=plan, dtype=plan._model.dtype, **options)


def sent_to_others(ranks: Sequence[AbsentPeers]) -> float:
    """The bytes of a step, as the mean over the ranks. An all-reduce counts as a ring."""
    size = len(ranks)
    swaps = sum(own.sum() - own[peers.rank] for peers in ranks for own in peers.traffic)
    return swaps / size + 2 * sum(ranks[0].sums) * (1 - 1 / size)


def link_seconds(ranks: Sequence[AbsentPeers], topology: Topology) -> float:
    """A collective lasts as long as its fullest link, in either direction."""
    size, local = len(ranks), topology.ranks_per_machine or 1

    def transfer(inside: float, between: float) -> float:
        return topology.latency + max(inside / topology.inside, between / topology.between)

    machine = np.arange(size) // local
    is_far, seconds = machine[:, None] != machine, 0.0
    is_near = ~is_far & ~np.eye(size, dtype=bool)
    for matrix in map(np.array, zip(*(own.traffic for own in ranks), strict=True)):
        fullest = [
            max((matrix * links).sum(axis).max() for axis in (0, 1)) for links in (is_near, is_far)
        ]
        seconds += transfer(*fullest)
    # A ring in each machine, and one between the machines for each rank's share.
    for count in ranks[0].sums:
        seconds += transfer(2 * count * (1 - 1 / local), 2 * count / local * (1 - local / size))
    return seconds
