"""Gives the owners' gradients to the tables, with no loop over them in the usual case."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import _core
from ..._autograd import requests
from ..._autograd.fused_set import hand_over, reaches_tables, wanted_tables
from ..._grad import enqueue, new_gradient
from ..._grad.set_grads import SetGrads
from ..._lookup.gradients import Gradients
from ..._tables.attached import Changes
from ..._tables.fused import fused_of, has_hooks
from ..._tables.hooks import steps_in_backward, watch_for_hooks
from ..peers import Peers
from .channel import Channel


class Delivery:
    """As in `FusedSet`, the autograd node's input is a dummy tensor, and not the tables.

    `needed` says which of the tables are trained.
    """

    def __init__(
        self,
        tables: Mapping[str, Tensor],
        needed: tuple[bool, ...],
        channels: Sequence[Channel],
        peers: Peers,
    ) -> None:
        self._grads: dict[Channel, tuple[object, SetGrads]] = {}
        self._names, self.tables = list(tables), tuple(tables.values())
        self.needed, self._peers = needed, peers
        # Every rank joins the exchanges of these channels' gradients.
        self.trained = {own for own in channels if any(needed[n] for n in own.numbers)}
        self._trained_here = {own for own in channels if any(needed[n] for n in own.held)}
        self._held = {n for own in channels for n in own.held}
        self._cut = {n for own in channels if self._ranks_of(own) for n in own.numbers}
        with torch.inference_mode(False):
            self.anchor = torch.zeros((), device=peers.device, requires_grad=True)
        # The value of `Changes.count` at which the usual way last held, and the stand-ins then.
        self._checked_at = -1
        self._stand_ins: list[tuple[int, Tensor]] = []
        requests.watch(self)

    def __del__(self) -> None:
        self.withdraw()

    def trains_here(self, channel: Channel) -> bool:
        return channel in self._trained_here

    def withdraw(self) -> None:
        for _, grads in self._grads.values():
            grads.withdraw()

    def deliver(self, node: Any, gradients: Mapping[Channel, Gradients]) -> None:
        if node.cuembed_request is None and reaches_tables(node) and self._is_usual():
            for channel, own in gradients.items():
                self._set_grads(channel, own).enqueue(own)
            enqueue(self._stand_ins, None, self._peers)
        else:
            self._deliver_each(node, gradients)

    def _is_usual(self) -> bool:
        """Whether every trained table has a fused optimizer, and none has a hook or is frozen."""
        if not _core.attributes_are(self.tables, Tensor.requires_grad, self.needed):
            return False
        if self._checked_at != (count := Changes.count):
            trained = [table for table, own in zip(self.tables, self.needed, strict=True) if own]
            if not all(map(fused_of, trained)) or not watch_for_hooks(trained):
                return False
            self._checked_at, self._stand_ins = count, self._find_stand_ins(self.needed)
        return True

    def _find_stand_ins(self, wanted: Sequence[bool]) -> list[tuple[int, Tensor]]:
        """A table for each optimizer that has no shard here to train.

        It gets an empty gradient, so that this rank joins the others in `GradScaler`'s checks.
        """
        chosen: dict[object, int] = {}
        for number in sorted(self._cut, key=self._held.__contains__):
            if wanted[number] and (fused := fused_of(self.tables[number])):
                chosen |= dict.fromkeys(fused.optimizers(), number)
        return [(0, self.tables[n]) for n in sorted(set(chosen.values()) - self._held)]

    def _set_grads(self, channel: Channel, gradients: Gradients) -> SetGrads:
        table_set, known = gradients.transposed.table_set, self._grads.get(channel)
        if known is None or known[0] is not table_set:
            assert table_set is not None
            self.withdraw()
            tables = [(i, self.tables[n]) for i, n in enumerate(channel.held) if self.needed[n]]
            known = table_set, SetGrads(table_set, tables, ranks=self._ranks_of(channel))
            self._grads[channel] = known
        return known[1]

    def _deliver_each(self, node: Any, gradients: Mapping[Channel, Gradients]) -> None:
        self.withdraw()
        wanted = wanted_tables(node)
        is_queued = node.cuembed_request is None or node.cuembed_request.accumulates
        for name, table, is_wanted in zip(self._names, self.tables, wanted, strict=True):
            # A checkpoint would take another optimizer's state to be the same on all ranks, and
            # save only one rank's.
            if is_queued and is_wanted and not fused_of(table):
                raise RuntimeError(
                    f"{self._peers.name}: table {name!r} has no optimizer from "
                    "cuembed.torch.optim; give it to one, or freeze it with requires_grad_(False)"
                )
        returned: list[Tensor | None] = [None] * len(self.tables)
        for channel, own in gradients.items():
            ranks, flags = self._ranks_of(channel), [wanted[n] for n in channel.held]
            dense = own.dense(flags) if not is_queued and any(flags) else []
            for index, number in enumerate(channel.held):
                if not wanted[number]:
                    continue
                if not is_queued:
                    returned[number] = dense[index]
                elif has_hooks(table := self.tables[number]) or steps_in_backward(table):
                    returned[number] = new_gradient(table, own, index, ranks)
                else:
                    enqueue([(index, table)], own, ranks)
        if is_queued:
            enqueue(self._find_stand_ins(wanted), None, self._peers)
        hand_over(node, returned)

    def _ranks_of(self, channel: Channel) -> Peers | None:
        return None if channel.key.way == "replicated" else self._peers
