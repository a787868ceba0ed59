"""What a plan fixes about every batch: where indices go, and where results land.

A *bucket* holds a feature's indices for one range of rows: a row-wise table's features have one for
each rank, and the others just one. A *route* takes a bucket to a rank that looks it up.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .placement import Table, shard_length


class Route(NamedTuple):
    feature: int
    bucket: int
    # The columns of the collection's output that its results fill.
    columns: range


class RouteTensors(NamedTuple):
    """The numbers of `Routes` that are needed on the device."""

    # For each feature: its table's rows, the rows of each of its buckets, and its first bucket.
    rows: Tensor
    bucket_rows: Tensor
    first_bucket: Tensor
    # The bucket of each route, rank after rank, and where each rank's routes start.
    sent_buckets: Tensor
    rank_starts: Tensor
    # The buckets of the replicated tables, which stay on this rank.
    local_buckets: Tensor
    # For each of the summed columns: 0, or 1 + the feature whose mean it belongs to.
    divisors: Tensor
    # The index of each output column among those that arrive; None if they arrive in order.
    order: Tensor | None


class Routes:
    def __init__(self, tables: Sequence[Table], world_size: int) -> None:
        """`tables` has the table of each feature."""
        self.tables = tables
        self._counts = [world_size if table.cut_axis() == 0 else 1 for table in tables]
        self._first_buckets = [0, *accumulate(self._counts)]
        self._first_columns = [0, *accumulate(table.width for table in tables)]
        self.buckets = self._first_buckets[-1]
        kinds = [table.placement.kind for table in tables]
        summed = [f for f, kind in enumerate(kinds) if kind == "row_wise"]
        others = [f for f, kind in enumerate(kinds) if kind in ("table_wise", "column_wise")]
        replicated = [f for f, kind in enumerate(kinds) if kind == "replicated"]
        # Every rank's results start with the partial sums of the row-wise tables' features.
        self.by_rank = [self._to(rank, summed + others) for rank in range(world_size)]
        self.summed = self._to(0, summed)
        self.local = self._to(0, replicated)
        self.summed_width = _width(self.summed)
        self.widths = list(map(_width, self.by_rank))
        self.has_summed_means = any(tables[f].mode == "mean" for f in summed)
        is_narrow = all(table.rows <= 2**31 for table in tables)
        self.index_type = torch.int32 if is_narrow else torch.int64
        self._tensors: dict[torch.device, RouteTensors] = {}

    def tensors(self, device: torch.device) -> RouteTensors:
        if device not in self._tensors:
            # Autograd saves them, which it could not if they were made in inference mode.
            with torch.inference_mode(False):
                self._tensors[device] = self._upload(device)
        return self._tensors[device]

    def _to(self, rank: int, features: Sequence[int]) -> list[Route]:
        routes = []
        for f in features:
            if shard := self.tables[f].shard_on(rank):
                first, bucket = self._first_columns[f], self._first_buckets[f]
                columns = range(first + shard[1].start, first + shard[1].stop)
                routes.append(Route(f, bucket + (rank if self._counts[f] > 1 else 0), columns))
        return routes

    def _upload(self, device: torch.device) -> RouteTensors:
        def upload(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        rows = [table.rows for table in self.tables]
        unsummed = [route for routes in self.by_rank for route in routes[len(self.summed) :]]
        arriving = [c for route in self.summed + unsummed + self.local for c in route.columns]
        return RouteTensors(
            rows=upload(rows),
            bucket_rows=upload(list(map(shard_length, rows, self._counts))),
            first_bucket=upload(self._first_buckets[:-1]),
            sent_buckets=upload([route.bucket for routes in self.by_rank for route in routes]),
            rank_starts=upload([0, *accumulate(map(len, self.by_rank))]),
            local_buckets=upload([route.bucket for route in self.local]),
            divisors=upload(
                [
                    1 + route.feature if self.tables[route.feature].mode == "mean" else 0
                    for route in self.summed
                    for _ in route.columns
                ]
            ),
            order=None if arriving == sorted(arriving) else upload(arriving).argsort(),
        )


def _width(routes: Sequence[Route]) -> int:
    return sum(len(route.columns) for route in routes)
