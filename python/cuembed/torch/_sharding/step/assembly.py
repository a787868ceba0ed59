"""Makes a rank's results from the rows that come back to it.

The channels of one width return their rows to one matrix. Each row is added to some bags, as a
table's gradient adds each bag to some rows. So the results are a `backward`, and their gradient is
a `forward`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...._ops.backward import backward, weights_grad
from ...._ops.forward import forward
from ...._ops.jagged import bag_ids
from ...._ops.transpose import transpose
from ..._lookup.features import offsets_of
from ..._lookup.gradients import wide_type
from .batch import Batch, upload
from .channel import Channel, Sent, gather


class Group:
    """The channels of one width and way of pooling. Its results are `[batch * slots, width]`."""

    def __init__(self, channels: Sequence[Channel], dtype: torch.dtype) -> None:
        self.channels, self.dtype = channels, dtype
        self.width, self.pooling = channels[0].key.width, channels[0].key.pooling
        self.slots = [slot for channel in channels for slot in channel.routes.slots]
        self.is_pooled = self.slots[0].piece.table.mode != "concat"
        self.rows_type, self.gradient_type = (
            max(types, key=lambda own: own.itemsize)
            for types in zip(*((c.key.dtype, c.gradient_type) for c in channels), strict=True)
        )
        device = channels[0].peers.device
        # Slots that are in the order of the output need no copy afterwards.
        order = sorted(range(len(self.slots)), key=self._output_order)
        places = upload(order, device).argsort().int()
        self.places = places.split([len(channel.routes.slots) for channel in channels])
        divides = [own for channel in channels for own in channel.divides]
        self.by_column = [self.slots[s] for s in order]
        self.features = upload([slot.feature for slot in self.by_column], device)
        self.divides = (
            upload([divides[s] for s in order], device, torch.bool) if any(divides) else None
        )

    def _output_order(self, number: int) -> tuple[int, int]:
        slot = self.slots[number]
        return slot.feature, slot.piece.columns.start

    def assembly(
        self, batch: Batch, sent: Sequence[Sent], weights: Sequence[Any], rows: Tensor
    ) -> "Assembly":
        pooled = _Summed if self.pooling == "sum" else _Pooled
        return (pooled if self.is_pooled else _Unpooled)(self, batch, sent, weights, rows)


class Assembly(ABC):
    """One batch of a group. `rows` is where its channels return theirs, one after another."""

    # See `Channel.find_present`. A group that needs it has only one channel.
    present: Tensor | None = None

    def __init__(
        self, group: Group, batch: Batch, sent: Sequence[Sent], weights: Sequence[Any], rows: Tensor
    ) -> None:
        self._group, self._sent, self.rows = group, sent, rows
        self.sizes = [len(own.runs) for own in sent]
        # Row r is added to the results `_targets[_offsets[r]:_offsets[r + 1]]`.
        self._offsets = offsets_of(_joined([own.runs for own in sent]))
        self._targets = self._find_targets(batch)
        self._weights: Tensor | None = None
        pairs = list(zip(group.channels, weights, sent, strict=True))
        if weights[0] is not None and any(channel.returns_rows for channel in group.channels):
            # The owners have already applied the weights of pooled rows.
            self._weights = _joined(
                [w.detach() if c.returns_rows else w.new_ones(len(s.bags)) for c, w, s in pairs]
            )
        self._prepare(batch, weights[0] is not None)

    @abstractmethod
    def results(self) -> Tensor: ...

    def forget_rows(self) -> None:
        """Only the weights' gradient needs them after `results`."""
        self.rows = self.rows.new_empty(0)

    def gradient(self, grad: Tensor) -> Tensor:
        """That of `rows`."""
        options = {"weights": self._weights, "out_dtype": self._group.gradient_type}
        return forward(grad, self._targets, self._offsets, mode="sum", nan_if_bad=False, **options)

    def weights_gradients(self, grad: Tensor) -> Sequence[Tensor | None]:
        """That of each channel's weights. It has a meaning only for those that return rows."""
        if self._weights is None:
            return [None] * len(self._sent)
        rows, grad = (own.to(self._weights.dtype) for own in (self.rows, grad))
        return self._weights_gradient(rows, grad).split([len(own.bags) for own in self._sent])

    def _weights_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        bags = self._targets, self._offsets
        return weights_grad(rows, grad, *bags, mode="sum", weights=self._weights)

    @abstractmethod
    def _prepare(self, batch: Batch, is_weighted: bool) -> None:
        """Does what can be done while the rows are on their way."""

    def _find_targets(self, batch: Batch) -> Tensor:
        count, device = len(self._group.slots), self.rows.device
        samples = torch.arange(0, batch.size * count, count, dtype=torch.int32, device=device)
        pairs = zip(self._group.places, self._sent, strict=True)
        return _joined([(p[:, None] + samples).view(-1).index_select(0, s.bags) for p, s in pairs])

    def _row_of_each_entry(self) -> Tensor:
        return bag_ids(self._offsets, total=len(self._targets))


class _Summed(Assembly):
    def _prepare(self, batch: Batch, is_weighted: bool) -> None:
        group, bags = self._group, (self._targets, self._offsets)
        count = batch.size * len(group.slots)
        self._t = transpose(*bags, num_rows=count, mode="sum", weights=self._weights)
        self._divisors = None
        # With weights, it is those that have been divided.
        if group.divides is not None and not is_weighted:
            lengths = batch.lengths[group.features].T.where(group.divides, 1).clamp(min=1)
            self._divisors = lengths.to(wide_type(group.dtype)).reshape(-1, 1)

    def results(self) -> Tensor:
        if self._divisors is None:
            return backward(self.rows, self._t, out_dtype=self._group.dtype)
        sums = backward(self.rows, self._t, out_dtype=self._divisors.dtype)
        self._weights = self._divisors.view(-1).reciprocal().index_select(0, self._targets)
        return sums.div_(self._divisors).to(self._group.dtype)


class _Pooled(Assembly):
    """For a mode that is no sum. The bags are looked up in `rows`, as if that were the table."""

    def _prepare(self, batch: Batch, is_weighted: bool) -> None:
        # The first of equal rows is the maximum, so the entries go back to the batch's order.
        sources = _joined([own.sorted.entries.sources[own.sorted.order] for own in self._sent])
        self._order = sources.argsort(stable=True)
        self._bags: dict[str, Any] = {
            "indices": self._row_of_each_entry()[self._order],
            "bag_ids": self._targets[self._order].long(),
            "batch_size": batch.size * len(self._group.slots),
            "mode": self._group.pooling,
            "weights": None if self._weights is None else self._weights[self._order],
        }

    def results(self) -> Tensor:
        if self.present is not None:
            rows = self._bags["indices"]
            self._bags |= {"indices": rows.where(self.present[rows], -1), "padding_idx": -1}
        out, self._t = forward(self.rows, **self._bags, return_transpose=True)
        return out

    def gradient(self, grad: Tensor) -> Tensor:
        return backward(grad, self._t, out_dtype=self._group.gradient_type)

    def _weights_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        own = weights_grad(grad, rows, **self._bags)
        return torch.empty_like(own).scatter_(0, self._order, own)


class _Unpooled(Assembly):
    """Its results are a row for each entry, in the order of `Group.slots`."""

    def _find_targets(self, batch: Batch) -> Tensor:
        orders = [own.sorted.order for own in self._sent]
        firsts = accumulate(map(len, orders), initial=0)
        return _joined(
            [own + first if first else own for own, first in zip(orders, firsts, strict=False)]
        )

    def _prepare(self, batch: Batch, is_weighted: bool) -> None:
        rows = self._row_of_each_entry()
        self._sources = torch.empty_like(rows).scatter_(0, self._targets.long(), rows)

    def results(self) -> Tensor:
        return gather(self.rows, self._sources)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
