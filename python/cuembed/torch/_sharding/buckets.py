"""Checks a rank's own batch, and sorts its indices into buckets."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.jagged import bag_ids
from ..._ops.transpose import transpose
from ..._runtime import synchronize
from .._lookup.features import key_order, offsets_of, repeated, unpack
from .routes import Routes

NAME = "ShardedEmbeddingBagCollection"


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    size: int
    # The feature of each key or -1, and the key of each feature. None if the keys are the features.
    order: tuple[Tensor, Tensor] | None

    def by_feature(self, of_bags: Tensor, features: int) -> Tensor:
        """From a number for each bag, those of the features, as `[features, size]`."""
        if self.order is None:
            return of_bags.view(features, self.size)
        return of_bags.view(len(self.order[0]), self.size)[self.order[1]]


class Buckets(NamedTuple):
    # The length of each bag, as [buckets, batch].
    lengths: Tensor
    # Where each bucket starts in `rows`, and how many it has.
    starts: Tensor
    counts: Tensor
    # The indices, bucket by bucket, each counted from its bucket's first row.
    rows: Tensor
    # The position in the batch of each of `rows`; None if they have not moved.
    sources: Tensor | None

    def sizes(self, buckets: Tensor) -> Tensor:
        return self.counts[buckets]

    def take(
        self, buckets: Tensor, total: int, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rows, bag lengths and weights of these buckets, which have `total` rows in all."""
        positions = spans(self.starts[buckets], self.sizes(buckets), total)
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
    keys, indices, offsets, weights = unpack(NAME, features, is_weighted)
    _check_array("values", indices, device, "integers")
    _check_array("offsets", offsets, device, "integers")
    if weights is not None:
        _check_array("weights", weights, device, "floats")
    if indices.dim() != 1:
        raise ValueError(f"{NAME}: values has shape {tuple(indices.shape)}, expected one axis")
    size, order = (len(offsets) - 1) // len(keys), key_order(NAME, names, keys)
    if len(order) > len(keys):
        indices, offsets, weights = repeated(len(order) // len(keys), indices, offsets, weights)
    both = None
    if order != list(range(len(names))):
        places = sorted(range(len(order)), key=order.__getitem__)[-len(names) :]
        both = torch.tensor(order, device=device), torch.tensor(places, device=device)
    return Batch(indices.long(), offsets.long(), weights, size, both)


def _check_array(name: str, array: Tensor, device: torch.device, expected: str) -> None:
    if array.device != device:
        raise ValueError(f"{NAME}: {name} is on {array.device}, but the tables are on {device}")
    found = "floats" if array.is_floating_point() else "integers"
    # torch.tensor([]) holds floats.
    if array.numel() and (found != expected or array.is_complex() or array.dtype is torch.bool):
        raise TypeError(f"{NAME}: {name} has type {array.dtype}, expected {expected}")


def sort_into_buckets(batch: Batch, routes: Routes, names: list[str]) -> Buckets:
    """Raises at once for a bad index or offset, so that none leaves its rank."""
    indices, offsets, _, size, order = batch
    tensors = routes.tensors(indices.device)
    bags = bag_ids(offsets, total=len(indices))
    if indices.is_cuda:
        synchronize(torch.cuda.current_stream(indices.device))
    keys = bags // max(size, 1)
    features = keys if order is None else order[0][keys]
    is_bad = ((indices < 0) | (indices >= tensors.rows[features])) & (features >= 0)
    if is_bad.any():
        position = int(is_bad.nonzero()[0])
        feature, start = int(features[position]), int(offsets[keys[position] * size])
        raise IndexError(
            f"{NAME}: index {int(indices[position])} at position {position - start} of feature "
            f"{names[feature]!r} is out of range for a table of {routes.tables[feature].rows} rows"
        )
    if routes.buckets == len(names):
        lengths = batch.by_feature(offsets.diff(), len(names))
        # The sum is each feature's first offset, or 0 in a batch of no samples.
        starts = batch.by_feature(offsets[:-1], len(names))[:, :1].sum(1)
        return Buckets(lengths, starts, lengths.sum(1), indices, None)
    bucket_rows = tensors.bucket_rows[features]
    buckets = tensors.first_bucket[features] + indices // bucket_rows
    if order is not None:
        buckets.masked_fill_(features < 0, routes.buckets)
    # The transpose is a stable sort, here on the few bits of a bucket's number. The indices of keys
    # that no feature reads come last.
    buckets, sources, _ = transpose(buckets, num_rows=routes.buckets + 1, mode="concat").to_coo()
    new_bags = buckets * size + (bags - keys * size)[sources]
    every_bag = torch.arange(routes.buckets * size + 1, device=indices.device)
    lengths = torch.searchsorted(new_bags, every_bag).diff().view(routes.buckets, size)
    counts, rows = lengths.sum(1), (indices % bucket_rows)[sources]
    return Buckets(lengths, offsets_of(counts)[:-1], counts, rows, sources)
