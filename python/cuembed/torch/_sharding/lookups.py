"""The two autograd nodes of a sharded collection.

Every rank has each node, with a parameter for each table, whatever it holds of them. So all ranks
meet the same collectives in the same order in backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ..._sparse_grad import SparseGrad
from ..._transpose import transpose
from .._autograd.eager import fused_tables, hand_over
from .._grad import enqueue
from .._lookup.calls import Gradients, Lookup, Sorted, sort, weights_gradient, wide_type
from .._tables.fused import fused_of, is_accumulating
from .._tables.sets import BoundSet, bind
from .buckets import NAME
from .exchange import Arrived, Peers, Traffic
from .shard import ShardedBag, shard_of


class LocalTables:
    """Some of a collection's tables, of which this rank looks up those in `features` as a set."""

    def __init__(self, bags: Sequence[ShardedBag], features: Sequence[ShardedBag]) -> None:
        self.bags = bags
        looked_up = set(features)
        self.held = [place for place, bag in enumerate(bags) if bag in looked_up]
        seats = {bags[place]: seat for seat, place in enumerate(self.held)}
        self._features = tuple(seats[bag] for bag in features)
        tables = [bag._shard.table for bag in features]
        # Only the rank that brought a bag knows the divisor of a row-wise mean.
        self._modes = " ".join("sum" if t.cut_axis() == 0 else t.mode for t in tables)

    def parameters(self) -> list[Tensor]:
        return [bag.weight for bag in self.bags]

    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(table.requires_grad for table in self._held_tables())

    def bound_set(self) -> tuple[BoundSet, list[Tensor]] | None:
        return (self._bind(), self._held_tables()) if self.held else None

    def forward(
        self,
        ctx: Any,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        dtype: torch.dtype,
        is_training: bool,
    ) -> Tensor:
        owner = self._bind()
        options = {"weights": weights, "out_dtype": dtype, "return_transpose": is_training}
        result = owner.set.forward(indices, offsets, **options)
        ctx.save_for_backward(indices, offsets, weights, *self._held_tables())
        ctx.sorted = (
            Sorted(result[1], len(indices), weights is not None, owner) if is_training else None
        )
        return result[0] if is_training else result

    def weights_gradient(self, ctx: Any, grad_output: Tensor) -> Tensor:
        return weights_gradient(grad_output, *self._saved(ctx))

    def gradients(self, ctx: Any, grad_output: Tensor) -> Gradients:
        # Like saved tensors, it must not outlive the pass. A retained graph sorts again.
        known, ctx.sorted = ctx.sorted, None
        tables, lookup = self._saved(ctx)
        return Gradients(grad_output, known or sort(tables, 0, lookup))

    def _saved(self, ctx: Any) -> tuple[list[Tensor], Lookup]:
        indices, offsets, weights, *tables = ctx.saved_tensors
        return tables, Lookup(indices, offsets, weights, self._modes, features=self._features)

    def _held_tables(self) -> list[Tensor]:
        return [self.bags[place].weight for place in self.held]

    def _bind(self) -> BoundSet:
        return bind(self._held_tables(), self._features, self._modes)


def _table_nodes(ctx: Any) -> list[Any]:
    """None for a table that needs no gradient."""
    nodes = [node for node, _ in ctx.next_functions[-len(ctx.local.bags) :]]
    for node in filter(None, nodes):
        if (
            (shard := shard_of(node.variable))
            and not fused_of(node.variable)
            and is_accumulating(node)
        ):
            # Another optimizer's state would look the same on all ranks, and be saved from one.
            raise RuntimeError(
                f"{NAME}: table {shard.table.name!r} has no optimizer from cuembed.torch.optim; "
                "give it to one, or freeze it with requires_grad_(False)"
            )
    return nodes


def _deliver(nodes: list[Any], gradients: Gradients, ranks: Peers | None) -> list[Tensor | None]:
    """Queues the gradient of each table of a lookup, or returns it for autograd."""
    fused = fused_tables(nodes)
    queued = {place for place, _ in fused}
    needed = [node is not None and place not in queued for place, node in enumerate(nodes)]
    grads = gradients.dense(needed) if any(needed) else [None] * len(nodes)
    for place, grad in hand_over(fused, gradients, ranks):
        grads[place] = grad
    return grads


class OnOwners(Function):
    """Sends the weights after the indices, looks up what has arrived, and returns the results."""

    @staticmethod
    def forward(
        ctx: Any,
        local: LocalTables,
        traffic: Traffic,
        arrived: Arrived,
        dtype: torch.dtype,
        is_training: bool,
        weights: Tensor | None,
        *tables: Tensor,
    ) -> Tensor:
        ctx.local, ctx.traffic, ctx.order = local, traffic, arrived.order
        peers = traffic.peers
        if weights is not None:
            weights = peers.swap(weights, traffic.indices_out, traffic.indices_in)[arrived.order]
        results = tables[0].new_empty(0, dtype=dtype)
        if local.held:
            results = local.forward(ctx, *arrived[:2], weights, dtype, is_training)
        ctx.shape = results.shape
        return peers.swap(results, traffic.results_out, traffic.results_in)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        local, traffic, nodes = ctx.local, ctx.traffic, _table_nodes(ctx)
        peers = traffic.peers
        grad = peers.swap(grad_output, traffic.results_in, traffic.results_out).view(ctx.shape)
        grad = grad.to(wide_type(grad.dtype))
        of_weights = None
        if ctx.needs_input_grad[5]:
            received = grad.new_empty(ctx.order.shape)
            if local.held:
                received[ctx.order] = local.weights_gradient(ctx, grad)
            of_weights = peers.swap(received, traffic.indices_in, traffic.indices_out)
        of_tables: list[Tensor | None] = [None] * len(nodes)
        ranks = peers if peers.size > 1 else None
        if any(held := [nodes[place] for place in local.held]):
            # As DistributedDataParallel averages. It will do so itself for what made the weights.
            gradients = local.gradients(ctx, grad.div_(peers.size))
            for place, own in zip(local.held, _deliver(held, gradients, ranks), strict=True):
                of_tables[place] = own
        # An empty gradient makes this rank take part in whatever needs those of all ranks.
        is_held = set(local.held)
        enqueue([pair for pair in fused_tables(nodes) if pair[0] not in is_held], None, ranks)
        return None, None, None, None, None, of_weights, *of_tables


class OnReplicas(Function):
    """Looks up this rank's own bags, and averages the tables' gradients over the ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        local: LocalTables,
        peers: Peers,
        indices: Tensor,
        offsets: Tensor,
        is_training: bool,
        weights: Tensor | None,
        *tables: Tensor,
    ) -> Tensor:
        ctx.local, ctx.peers = local, peers
        return local.forward(ctx, indices, offsets, weights, tables[0].dtype, is_training)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        local, nodes = ctx.local, _table_nodes(ctx)
        of_weights = local.weights_gradient(ctx, grad_output) if ctx.needs_input_grad[5] else None
        of_tables: list[Tensor | None] = [None] * len(nodes)
        if trained := [i for i, place in enumerate(local.held) if nodes[place]]:
            own = local.gradients(ctx, grad_output).sums()
            for i, mean in zip(
                trained, _averaged([own[i] for i in trained], ctx.peers), strict=True
            ):
                of_tables[local.held[i]] = _deliver([nodes[local.held[i]]], mean, None)[0]
        return None, None, None, None, None, of_weights, *of_tables


def _averaged(grads: Sequence[SparseGrad], peers: Peers) -> list[Gradients]:
    """Each as the gradient of a plain lookup of the rows that any rank has named."""
    # A last column counts the ranks that name a row, whose gradient may well be zero.
    shapes = [(grad._num_rows, grad.values.shape[1] + 1) for grad in grads]
    sizes = [rows * width for rows, width in shapes]
    flat = grads[0].values.new_zeros(sum(sizes))
    sums = [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
    for total, grad in zip(sums, grads, strict=True):
        total[grad.rows] = torch.nn.functional.pad(grad.values, (0, 1), value=1)
    peers.add_up(flat)
    means = []
    for total in sums:
        rows = torch.arange(len(total), device=total.device).where(total[:, -1] > 0, -1)
        t = transpose(rows, num_rows=len(rows), mode="concat", padding_idx=-1)
        means.append(Gradients(total[:, :-1] / peers.size, Sorted(t, len(rows))))
    return means
