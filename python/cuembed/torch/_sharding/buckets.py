"""Checks a rank's own batch, and sorts its indices into buckets."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.jagged import bag_ids
from ..._ops.transpose import transpose
from ..._runtime import synchronize
from .._lookup.features import offsets_of, read_batch
from .routes import Routes

NAME = "ShardedEmbeddingBagCollection"


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    size: int


class Buckets(NamedTuple):
    # The length of each bag, as [buckets, batch].
    lengths: Tensor
    # Where each bucket starts in `rows`, and the last one ends.
    cuts: Tensor
    # The indices, bucket after bucket, each counted from its bucket's first row.
    rows: Tensor
    # The position in the batch of each of `rows`; None if they have not moved.
    sources: Tensor | None

    def sizes(self, buckets: Tensor) -> Tensor:
        return self.cuts.diff()[buckets]

    def take(
        self, buckets: Tensor, total: int, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rows, bag lengths and weights of these buckets, which have `total` rows in all."""
        positions = spans(self.cuts[buckets], self.sizes(buckets), total)
        if weights is not None:
            weights = weights[positions if self.sources is None else self.sources[positions]]
        return self.rows[positions], self.lengths[buckets], weights


def spans(starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """`range(start, start + size)` of each, laid end to end. `total` is the sum of the sizes."""
    cuts = offsets_of(sizes)
    shifts = (starts - cuts[:-1])[bag_ids(cuts, total=total)]
    return shifts.add_(torch.arange(total, device=cuts.device))


def read_own_batch(
    names: list[str], features: Any, device: torch.device, is_weighted: bool | None
) -> Batch:
    indices, offsets, weights, is_partial = read_batch(NAME, names, features, is_weighted)
    _check_array("values", indices, device, "integers")
    _check_array("offsets", offsets, device, "integers")
    if weights is not None:
        _check_array("weights", weights, device, "floats")
    if indices.dim() != 1:
        raise ValueError(f"{NAME}: values has shape {tuple(indices.shape)}, expected one axis")
    used = slice(max(0, int(offsets[-1])) if is_partial else None)
    size = (len(offsets) - 1) // len(names)
    return Batch(
        indices[used].long(), offsets.long(), weights if weights is None else weights[used], size
    )


def _check_array(name: str, array: Tensor, device: torch.device, expected: str) -> None:
    if array.device != device:
        raise ValueError(f"{NAME}: {name} is on {array.device}, but the tables are on {device}")
    found = "floats" if array.is_floating_point() else "integers"
    # torch.tensor([]) holds floats.
    if array.numel() and (found != expected or array.is_complex() or array.dtype is torch.bool):
        raise TypeError(f"{NAME}: {name} has type {array.dtype}, expected {expected}")


def sort_into_buckets(batch: Batch, routes: Routes, names: list[str]) -> Buckets:
    """Raises at once for a bad index or offset, so that none leaves its rank."""
    indices, offsets, _, size = batch
    tensors = routes.tensors(indices.device)
    bags = bag_ids(offsets, total=len(indices))
    if indices.is_cuda:
        synchronize(torch.cuda.current_stream(indices.device))
    features = bags // max(size, 1)
    is_bad = (indices < 0) | (indices >= tensors.rows[features])
    if is_bad.any():
        position = int(is_bad.nonzero()[0])
        feature = int(features[position])
        raise IndexError(
            f"{NAME}: index {int(indices[position])} at position "
            f"{position - int(offsets[feature * size])} of feature {names[feature]!r} is out of "
            f"range for a table of {routes.tables[feature].rows} rows"
        )
    if routes.buckets == len(names):
        lengths = offsets.diff().view(routes.buckets, size)
        return Buckets(lengths, offsets_of(lengths.sum(1)), indices, None)
    bucket_rows = tensors.bucket_rows[features]
    buckets = tensors.first_bucket[features] + indices // bucket_rows
    # The transpose is a stable sort, here on the few bits of a bucket's number.
    buckets, sources, _ = transpose(buckets, num_rows=routes.buckets, mode="concat").to_coo()
    new_bags = buckets * size + (bags - features * size)[sources]
    every_bag = torch.arange(routes.buckets * size + 1, device=indices.device)
    lengths = torch.searchsorted(new_bags, every_bag).diff().view(routes.buckets, size)
    return Buckets(lengths, offsets_of(lengths.sum(1)), (indices % bucket_rows)[sources], sources)
