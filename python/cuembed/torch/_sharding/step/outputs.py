"""Lays the groups' results out as a collection returns them, and takes their gradients apart."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._lookup.calls import cut
from .assembly import Group
from .batch import Batch, upload


class Outputs(Protocol):
    def join(self, results: Sequence[Tensor], batch: Batch) -> tuple[Tensor, ...]: ...

    def split(self, grads: Sequence[Tensor]) -> list[Tensor]: ...


class PooledOutputs:
    """One matrix, with the features side by side. Columns are moved in the longest equal runs."""

    def __init__(
        self, groups: Sequence[Group], widths: Sequence[int], device: torch.device
    ) -> None:
        self._widths, self._total = [group.width for group in groups], sum(widths)
        self._run, firsts = math.gcd(*self._widths), [0, *accumulate(widths)]
        self._runs = [
            upload(
                [
                    (firsts[slot.feature] + column) // self._run
                    for slot in group.by_column
                    for column in slot.piece.columns[:: self._run]
                ],
                device,
            )
            for group in groups
        ]

    def join(self, results: Sequence[Tensor], batch: Batch) -> tuple[Tensor, ...]:
        if len(results) == 1:
            # A node's output that is a view could not be changed in place.
            return (results[0].view(batch.size, self._total).detach(),)
        out = results[0].new_empty(batch.size, self._total)
        target = out.view(batch.size, self._total // self._run, self._run)
        for runs, own in zip(self._runs, results, strict=True):
            target.index_copy_(1, runs, own.view(batch.size, len(runs), self._run))
        return (out,)

    def split(self, grads: Sequence[Tensor]) -> list[Tensor]:
        if len(self._widths) == 1:
            return [grads[0].contiguous().view(-1, self._widths[0])]
        source = grads[0].reshape(len(grads[0]), self._total // self._run, self._run)
        pairs = zip(self._runs, self._widths, strict=True)
        return [source.index_select(1, runs).view(-1, width) for runs, width in pairs]


class UnpooledOutputs:
    """A matrix for each feature."""

    def __init__(self, groups: Sequence[Group], widths: Sequence[int], _: torch.device) -> None:
        self._groups, self._count = groups, len(widths)
        self._features = [[slot.feature for slot in group.slots] for group in groups]

    def join(self, results: Sequence[Tensor], batch: Batch) -> tuple[Tensor, ...]:
        pieces: list[dict[int, Any]] = [{} for _ in range(self._count)]
        for group, features, own in zip(self._groups, self._features, results, strict=True):
            for slot, rows in zip(
                group.slots, cut(own, batch.counts(features).tolist()), strict=True
            ):
                pieces[slot.feature][slot.piece.columns.start] = rows
        return tuple(
            own[0] if len(own) == 1 else torch.cat([own[first] for first in sorted(own)], 1)
            for own in pieces
        )

    def split(self, grads: Sequence[Tensor]) -> list[Tensor]:
        def of_slot(grad: Tensor, columns: range) -> Tensor:
            return grad if len(columns) == grad.shape[1] else grad[:, columns.start : columns.stop]

        return [
            torch.cat([of_slot(grads[slot.feature], slot.piece.columns) for slot in group.slots])
            for group in self._groups
        ]
