"""One forward pass and its backward, as two autograd nodes with an exchange between them.

`_Serve` is made by the call, and begins to return the rows. `_Assemble` is made when the results
are first used, and waits for them. In backward `_Assemble` begins to send the gradient as soon as
it has one, and `_Serve` waits for it after the dense layers that came between the two.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ... import _private
from ..peers import Peers, Phase, Transfer
from .assembly import Assembly, Group
from .batch import Batch, raise_deferred_errors
from .channel import Channel, Sent, Served
from .delivery import Delivery
from .outputs import Outputs

# Among the nodes that are ready, autograd runs the one with the highest number. Ranks may first use
# their results at different points, but must all send their gradients at the same one.
_BEFORE_OTHER_NODES = 1 << 62


class Pass:
    """`sent` has the groups' channels in order. Without `delivery`, no table gets a gradient."""

    def __init__(
        self,
        peers: Peers,
        groups: Sequence[Group],
        outputs: Outputs,
        batch: Batch,
        sent: dict[Channel, Sent],
        delivery: Delivery | None,
    ) -> None:
        self._peers, self._number, self._groups = peers, peers.batches, groups
        self._outputs, self._batch, self._sent = outputs, batch, sent
        self.delivery = delivery
        self._trained = delivery.trained if delivery else set()
        self._needs_weights = False
        self._assemblies: list[Assembly] = []
        self._served: dict[Channel, Served | None] = {}
        # The rows that are on their way, each with where it belongs, and later their gradients.
        self._arriving: list[tuple[Transfer, Tensor]] = []
        self._gradients: dict[Channel, Transfer] = {}
        self._of_weights: dict[Channel, Tensor | None] = {}

    def start(self, weights: Sequence[Tensor | None]) -> Callable[[], tuple[Tensor, ...]]:
        """`weights` has each channel's. It returns a function that waits for the results."""
        anchor = self.delivery.anchor if self.delivery and self._trained else None
        token = _Serve.apply(self, anchor, *weights)
        is_inference, is_cuda = torch.is_inference_mode_enabled(), token.is_cuda
        stream = torch.cuda.current_stream(token.device) if is_cuda else None

        def finish() -> tuple[Tensor, ...]:
            # The results are those of the call, whatever the modes are when they are first used.
            with (
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(token.requires_grad),
                torch.cuda.stream(stream) if is_cuda else nullcontext(),
            ):
                results = _Assemble.apply(self, token)
            if token.requires_grad:
                _private.reorder_node(results[0].grad_fn, token.grad_fn, _BEFORE_OTHER_NODES)
            if is_cuda and (present := torch.cuda.current_stream(token.device)) != stream:
                present.wait_stream(stream)
            return results

        return finish

    def serve(self, weights: Sequence[Tensor | None], needs_weights: bool) -> None:
        self._needs_weights, by_channel = needs_weights, dict(zip(self._sent, weights, strict=True))
        for group in self._groups:
            sent = [self._sent[channel] for channel in group.channels]
            sizes = [len(own.runs) for own in sent]
            rows = self._batch.indices.new_empty(sum(sizes), group.width, dtype=group.rows_type)
            for channel, own, place in zip(group.channels, sent, rows.split(sizes), strict=True):
                dtype, trains = channel.key.dtype, channel in self._trained
                out = place if place.dtype is dtype else torch.empty_like(place, dtype=dtype)
                transfer, self._served[channel] = channel.serve(
                    own, by_channel[channel], out, trains
                )
                self._arriving.append((transfer, place))
            own_weights = [by_channel[channel] for channel in group.channels]
            self._assemblies.append(
                assembly := group.assembly(self._batch, sent, own_weights, rows)
            )
            first = group.channels[0]
            assembly.present = first.find_present(sent[0], self._served[first])

    def assemble(self) -> tuple[Tensor, ...]:
        for transfer, place in self._arriving:
            if transfer.wait() is not place:
                place.copy_(transfer.received)
        self._arriving = []
        results = [own.results() for own in self._assemblies]
        for own in () if self._needs_weights else self._assemblies:
            own.forget_rows()
        return self._outputs.join(results, self._batch)

    def send_gradients(self, grads: Sequence[Tensor]) -> None:
        error = None
        try:
            self._check_backward()
        except Exception as caught:
            error = caught
        self._peers.begin(Phase.BACKWARD, self._number, error)
        each = zip(self._groups, self._assemblies, self._outputs.split(grads), strict=True)
        for group, assembly, grad in each:
            if any(map(self._has_backward, group.channels)):
                of_rows = assembly.gradient(grad).split(assembly.sizes)
                for channel, own in zip(group.channels, of_rows, strict=True):
                    if self._has_backward(channel):
                        own = own.to(channel.gradient_type)
                        self._gradients[channel] = channel.send_gradient(self._sent[channel], own)
            if self._needs_weights:
                self._of_weights |= zip(
                    group.channels, assembly.weights_gradients(grad), strict=True
                )

    def receive_gradients(self, node: Any) -> list[Tensor | None]:
        """Delivers the tables' gradients, and returns that of each channel's weights."""
        transfers, of_weights, of_tables = self._gradients, self._of_weights, {}
        self._gradients, self._of_weights = {}, {}
        for channel, transfer in transfers.items():
            state = self._sent[channel], self._served[channel]
            gradients, own = channel.receive_gradient(*state, transfer.wait(), self._needs_weights)
            if own is not None:
                of_weights[channel] = own
            if gradients is not None and self.delivery and self.delivery.trains_here(channel):
                # Tables get the mean over the ranks, as under DistributedDataParallel. The weights'
                # gradient is not divided, since that wrapper averages the layers that made them.
                of_tables[channel] = gradients.scaled(torch.div, self._peers.size)
        results = list(map(of_weights.get, self._sent))
        if not _private.keeps_graph():
            self._sent, self._served, self._assemblies = {}, {}, []
        if self.delivery and self._trained:
            self.delivery.deliver(node, of_tables)
        return results

    def _has_backward(self, channel: Channel) -> bool:
        return channel in self._trained or (self._needs_weights and not channel.returns_rows)

    def _check_backward(self) -> None:
        name = self._peers.name
        if not self._sent:
            raise RuntimeError(
                f"{name}: backward has already run through this lookup; give the first one "
                "retain_graph=True"
            )
        for channel, own in self._served.items():
            if own is not None and own.version is not None and own.version != channel.version():
                raise RuntimeError(
                    f"{name}: a table was modified by an inplace operation between a lookup and "
                    "its backward pass, but the weights' gradient needs its rows"
                )
        raise_deferred_errors(self._peers.device)


class _Serve(Function):
    @staticmethod
    def forward(ctx: Any, own: Pass, anchor: Tensor | None, *weights: Tensor | None) -> Tensor:
        # `requests.py` finds the node by `steps`, and sets `cuembed_request`.
        ctx.own, ctx.steps, ctx.cuembed_request = own, own.delivery, None
        own.serve(weights, any(ctx.needs_input_grad[2:]))
        return torch.empty(0, dtype=torch.float32, device=own._peers.device)

    @staticmethod
    @_private.disable_dynamo
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.own.receive_gradients(ctx)


class _Assemble(Function):
    @staticmethod
    def forward(ctx: Any, own: Pass, token: Tensor) -> tuple[Tensor, ...]:
        ctx.own = own
        return own.assemble()

    @staticmethod
    @_private.disable_dynamo
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.own.send_gradients(grads)
        return None, grads[0].new_empty(0, dtype=torch.float32)
