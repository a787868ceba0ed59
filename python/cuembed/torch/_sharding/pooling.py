"""One forward pass: buckets go out, results come back, and the columns are put in order."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._autograd.dispatch import run
from .._lookup.calls import Lookup
from .._lookup.declared import Feature
from .._lookup.features import offsets_of
from .._lookup.gradients import is_capturing, wide_type
from .._private import is_transformed
from .buckets import NAME, Batch, Buckets, read_own_batch, sort_into_buckets
from .exchange import Header, Peers, Phase, Traffic, join_batches
from .lookups import LocalTables, OnOwners, OnReplicas, ShardSteps
from .replicas import Replicas
from .routes import Routes
from .shard import ShardedBag, shard_of


class Pooling:
    def __init__(
        self,
        bags: Mapping[str, ShardedBag],
        features: Sequence[Feature],
        peers: Peers,
        is_weighted: bool | None,
    ) -> None:
        self.features = [feature.name for feature in features]
        self._keys = [feature.key for feature in features]
        self._is_weighted = is_weighted
        self._bags, self._peers = list(bags.values()), peers
        by_feature = [bags[feature.table] for feature in features]
        self.routes = Routes([bag._shard.table for bag in by_feature], peers.size)
        self._replicas = LocalTables(
            [bag for bag in self._bags if bag._shard.table.placement.kind == "replicated"],
            [by_feature[route.feature] for route in self.routes.local],
        )
        self.shards = LocalTables(
            [bag for bag in self._bags if bag._shard.table.placement.kind != "replicated"],
            [by_feature[route.feature] for route in self.routes.by_rank[peers.rank]],
        )
        self._copies = Replicas(peers)

    def __call__(self, features: Any) -> Tensor:
        table = self._bags[0].weight
        self._peers.device = table.device
        tensors = self.routes.tensors(table.device)
        error, header = None, Header()
        counts = torch.zeros_like(tensors.rank_starts[1:])
        digest = counts[0]
        try:
            batch = self._checked(features)
            buckets = sort_into_buckets(batch, self.routes, self.features)
            counts = offsets_of(buckets.sizes(tensors.sent_buckets))[tensors.rank_starts].diff()
            has_written, digest = self._copies.digest(self._replicas.parameters())
            header = self._header(batch)._replace(has_written=has_written)
        except Exception as caught:
            error = caught
        sent, headers = self._peers.begin_forward(header, digest, counts, error)
        self._copies.make_equal(self._replicas.parameters(), headers)

        blocks = []
        if any(self.routes.by_rank):
            blocks += self._from_owners(batch, buckets, sent, headers)
        if self.routes.local:
            blocks.append(self._from_replicas(batch, buckets))
        values = torch.cat([block.to(table.dtype) for block in blocks], dim=1)
        if tensors.order is not None:
            values = values.index_select(1, tensors.order)
        if values.requires_grad and self._peers.size > 1 and self._has_exchanges(headers):
            number = self._peers.batches
            values.register_hook(lambda _: self._peers.check_in_step(Phase.BACKWARD, number))
        return values

    def _has_exchanges(self, headers: list[Header]) -> bool:
        """Whether backward has any collectives, which every rank must then join."""
        owners = self.shards.bags if any(self.routes.by_rank) else []
        if owners and any(header.weights_need_grad for header in headers):
            return True
        looked_up = [*owners, *(self._replicas.bags if self.routes.local else [])]
        return any(bag.weight.requires_grad for bag in looked_up)

    def _checked(self, features: Any) -> Batch:
        table = self._bags[0].weight
        if is_transformed() or is_capturing(table):
            raise NotImplementedError(
                f"{NAME} does not run under torch.func, forward-mode AD or CUDA graph capture"
            )
        if any(shard_of(bag.weight) is not bag._shard for bag in self._bags):
            raise RuntimeError(
                f"{NAME}: a table's parameter has been replaced, as FSDP does, but only this "
                "rank's shard belongs there; leave the collection out of fully_shard with "
                "ignored_params"
            )
        batch = read_own_batch(self._keys, features, table.device, self._is_weighted)
        if batch.weights is not None and any(t.mode == "max" for t in self.routes.tables):
            raise ValueError(f"{NAME}: the batch has weights, which mode 'max' does not take")
        return batch

    def _header(self, batch: Batch) -> Header:
        is_recording, weights = torch.is_grad_enabled(), batch.weights
        flags = [is_recording, *(is_recording and bag.weight.requires_grad for bag in self._bags)]
        return Header(
            training=zlib.crc32(bytes(flags)),
            batch=batch.size,
            has_weights=weights is not None,
            weights_need_grad=is_recording and weights is not None and weights.requires_grad,
        )

    def _from_owners(
        self, batch: Batch, buckets: Buckets, sent: list[int], headers: list[Header]
    ) -> list[Tensor]:
        """The columns of the row-wise tables, and then the other columns from each rank."""
        peers, routes, dtype = self._peers, self.routes, self._bags[0].weight.dtype
        batches = [header.batch for header in headers]
        traffic = Traffic(
            peers,
            indices_out=sent,
            indices_in=[header.indices for header in headers],
            results_out=[size * routes.widths[peers.rank] for size in batches],
            results_in=[batch.size * width for width in routes.widths],
        )
        tensors = routes.tensors(batch.indices.device)
        weights = _agreed_weights(batch, headers, wide_type(dtype))
        rows, lengths, weights = buckets.take(tensors.sent_buckets, sum(sent), weights)
        own_routes = len(routes.by_rank[peers.rank])
        arrived = join_batches(
            peers.swap(rows.to(routes.index_type), sent, traffic.indices_in),
            peers.swap(
                lengths.int(),
                [batch.size * len(theirs) for theirs in routes.by_rank],
                [size * own_routes for size in batches],
            ),
            own_routes,
            batches,
        )
        # Partial sums are sent in float32 or wider, so that the total is rounded only once.
        wire = wide_type(dtype) if routes.summed else dtype
        steps = ShardSteps(self.shards, wire, peers if peers.size > 1 else None)
        options = self.shards, steps, traffic, arrived
        results = OnOwners.apply(*options, weights, *self.shards.parameters())
        blocks = [
            block.view(batch.size, width).split(
                [routes.summed_width, width - routes.summed_width], 1
            )
            for block, width in zip(results.split(traffic.results_in), routes.widths, strict=True)
        ]
        summed = torch.stack([block[0] for block in blocks]).sum(0)
        if routes.has_summed_means:
            summed = _divided(summed, batch, tensors.divisors, len(self.features))
        return [summed, *(block[1] for block in blocks)]

    def _from_replicas(self, batch: Batch, buckets: Buckets) -> Tensor:
        own = self.routes.tensors(batch.indices.device).local_buckets
        rows, lengths, weights = buckets.take(own, int(buckets.sizes(own).sum()), batch.weights)
        steps = ShardSteps(self._replicas, self._bags[0].weight.dtype, None)
        options = self._replicas, steps, self._peers, (rows, offsets_of(lengths))
        return OnReplicas.apply(*options, weights, *self._replicas.parameters())


def _agreed_weights(batch: Batch, headers: list[Header], dtype: torch.dtype) -> Tensor | None:
    """If one rank sends weights, or wants their gradient back, all must join the exchange."""
    if not any(header.has_weights for header in headers):
        return None
    weights = torch.ones_like(batch.indices) if batch.weights is None else batch.weights
    weights = weights.to(dtype)
    if not weights.requires_grad and any(header.weights_need_grad for header in headers):
        return weights.clone().requires_grad_()
    return weights


def _divided(sums: Tensor, batch: Batch, divisors: Tensor, features: int) -> Tensor:
    """Turns the columns of row-wise means from sums into means."""
    if batch.weights is None:
        totals = batch.offsets.diff()
    else:
        one = sums.new_ones(1, 1, dtype=torch.float64)
        totals = run(
            [one], Lookup(torch.zeros_like(batch.indices), batch.offsets, batch.weights, "sum")
        )
    totals = nn.functional.pad(batch.by_feature(totals, features).T, (1, 0), value=1)
    totals = totals.to(sums.dtype)[:, divisors]
    is_zero = totals == 0
    return sums.masked_fill(is_zero, 0) / totals.masked_fill(is_zero, 1)
