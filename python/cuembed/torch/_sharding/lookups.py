"""The two autograd nodes of a sharded collection, which put collectives around a plain lookup.

Every rank has both nodes, with a parameter for every table, even one that it holds nothing of. So
all ranks run the same collectives in the same order in backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ..._ops.sparse_grad import SparseGrad
from .._autograd.node import Steps, backward, deliver, forward
from .._grad import enqueue
from .._lookup.calls import Lookup, TransposedLookup, look_up, transpose_rows
from .._lookup.gradients import Gradients, wide_type
from .._tables.fused import fused_of, fused_tables, is_accumulating
from .._tables.sets import BoundSet, bind
from .buckets import NAME
from .exchange import Arrived, Peers, Traffic
from .shard import ShardedBag, shard_of


class LocalTables:
    """Some of a collection's tables. This rank looks up those in `features`, as a table set."""

    def __init__(self, bags: Sequence[ShardedBag], features: Sequence[ShardedBag]) -> None:
        self.bags = bags
        looked_up = set(features)
        # The index in `bags` of each table of the table set.
        self.held = [index for index, bag in enumerate(bags) if bag in looked_up]
        in_set = {bags[index]: number for number, index in enumerate(self.held)}
        self._features = tuple(in_set[bag] for bag in features)
        tables = [bag._shard.table for bag in features]
        # A row-wise mean is divided later, by the rank that brought the bag and knows its length.
        self._modes = " ".join("sum" if t.cut_axis() == 0 else t.mode for t in tables)

    def parameters(self) -> list[Tensor]:
        return [bag.weight for bag in self.bags]

    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(table.requires_grad for table in self._held_tables())

    def bound_set(self) -> tuple[BoundSet, list[Tensor]] | None:
        tables = self._held_tables()
        return (bind(tables, self._features, self._modes), tables) if tables else None

    def forward(self, ctx: Any, steps: Any, bags: Sequence[Tensor], weights: Any) -> Tensor:
        """`bags` is the indices and the offsets. The weights precede the tables as inputs."""
        lookup = Lookup(bags[0], bags[1], weights, self._modes, features=self._features)
        needs_weights = ctx.needs_input_grad[-len(self.bags) - 1]
        return forward(ctx, steps, self._held_tables(), lookup, needs_weights, [steps.is_training])

    def _held_tables(self) -> list[Tensor]:
        return [self.bags[index].weight for index in self.held]


class ShardSteps(Steps):
    def __init__(self, local: LocalTables, out_dtype: torch.dtype, ranks: Peers | None) -> None:
        # Grad mode is read here, since it is always off inside a node.
        self.is_training, self.out_dtype, self.ranks = local.is_training(), out_dtype, ranks

    def look_up(self, ctx: Any, tables: Any, lookup: Lookup, needed: list[bool]) -> Any:
        return look_up(tables, lookup, True in needed, self.out_dtype)


def _table_nodes(ctx: Any) -> list[Any]:
    """The autograd node of each table, or None if it needs no gradient."""
    nodes = [node for node, _ in ctx.next_functions[-len(ctx.local.bags) :]]
    for node in filter(None, nodes):
        shard = shard_of(node.variable)
        if shard and not fused_of(node.variable) and is_accumulating(node):
            # A checkpoint would take another optimizer's state to be the same on all ranks, and
            # save only one rank's.
            raise RuntimeError(
                f"{NAME}: table {shard.table.name!r} has no optimizer from cuembed.torch.optim; "
                "give it to one, or freeze it with requires_grad_(False)"
            )
    return nodes


def _deliver(ctx: Any, gradients: Gradients, nodes: list[Any]) -> list[Tensor | None]:
    return deliver(ctx, gradients, [node is not None for node in nodes], fused_tables(nodes))


class OnOwners(Function):
    """Sends the weights to the tables' owners, looks up what has arrived, and returns results."""

    @staticmethod
    def forward(
        ctx: Any,
        local: LocalTables,
        steps: ShardSteps,
        traffic: Traffic,
        arrived: Arrived,
        weights: Tensor | None,
        *tables: Tensor,
    ) -> Tensor:
        ctx.local, ctx.steps, ctx.traffic, ctx.order = local, steps, traffic, arrived.order
        peers = traffic.peers
        if weights is not None:
            weights = peers.swap(weights, traffic.indices_out, traffic.indices_in)[arrived.order]
        results = tables[0].new_empty(0, dtype=steps.out_dtype)
        if local.held:
            results = local.forward(ctx, steps, arrived[:2], weights)
        ctx.shape = results.shape
        return peers.swap(results, traffic.results_out, traffic.results_in)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        local, traffic, nodes = ctx.local, ctx.traffic, _table_nodes(ctx)
        peers, needs_weights = traffic.peers, ctx.needs_input_grad[4]
        grad = peers.swap(grad_output, traffic.results_in, traffic.results_out).view(ctx.shape)
        grad = grad.to(wide_type(grad.dtype))
        held = [nodes[index] for index in local.held]
        own: Any = backward(ctx, grad, needs_weights, any(held)) if held else (None, None)
        of_weights, transposed = own
        if needs_weights:
            received = grad.new_empty(ctx.order.shape)
            if held:
                received[ctx.order] = of_weights
            of_weights = peers.swap(received, traffic.indices_in, traffic.indices_out)
        of_tables: list[Tensor | None] = [None] * len(nodes)
        if any(held):
            # Tables get the mean over the ranks, as under DistributedDataParallel. The weights'
            # gradient is not divided, since that wrapper averages the layers that made them.
            gradients = Gradients(grad.div_(peers.size), transposed)
            for index, result in zip(local.held, _deliver(ctx, gradients, held), strict=True):
                of_tables[index] = result
        # The other tables get an empty gradient, so that this rank joins clipping and unscaling.
        is_held = set(local.held)
        others = [pair for pair in fused_tables(nodes) if pair[0] not in is_held]
        enqueue(others, None, ctx.steps.ranks)
        return None, None, None, None, of_weights, *of_tables


class OnReplicas(Function):
    """Looks up this rank's own bags, and averages the tables' gradients over the ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        local: LocalTables,
        steps: ShardSteps,
        peers: Peers,
        bags: tuple[Tensor, Tensor],
        weights: Tensor | None,
        *tables: Tensor,
    ) -> Tensor:
        ctx.local, ctx.peers = local, peers
        return local.forward(ctx, steps, bags, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        local, nodes = ctx.local, _table_nodes(ctx)
        trained = {number: index for number, index in enumerate(local.held) if nodes[index]}
        of_weights, transposed = backward(ctx, grad_output, ctx.needs_input_grad[4], bool(trained))
        of_tables: list[Tensor | None] = [None] * len(nodes)
        if trained:
            own = Gradients(grad_output, transposed).sums()
            means = _averaged([own[number] for number in trained], ctx.peers)
            for index, mean in zip(trained.values(), means, strict=True):
                of_tables[index] = _deliver(ctx, mean, [nodes[index]])[0]
        return None, None, None, None, of_weights, *of_tables


def _averaged(grads: Sequence[SparseGrad], peers: Peers) -> list[Gradients]:
    """Each one's mean over the ranks, as the gradient of a plain lookup of all the named rows."""
    # A named row's gradient may be zero, so one more column counts the ranks that name each row.
    shapes = [(grad._num_rows, grad.values.shape[1] + 1) for grad in grads]
    sizes = [rows * width for rows, width in shapes]
    flat = grads[0].values.new_zeros(sum(sizes))
    sums = [piece.view(shape) for piece, shape in zip(flat.split(sizes), shapes, strict=True)]
    for total, grad in zip(sums, grads, strict=True):
        total[grad.rows] = torch.nn.functional.pad(grad.values, (0, 1), value=1)
    peers.add_up(flat)
    means = []
    for total in sums:
        rows = torch.arange(len(total), device=total.device).where(total[:, -1] > 0, -1)
        transposed = TransposedLookup(transpose_rows(rows, len(rows)), len(rows))
        means.append(Gradients(total[:, :-1] / peers.size, transposed))
    return means
