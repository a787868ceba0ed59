"""Batches whose ids have been sent ahead of their forward pass."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _private
from ..._keyed import record_stream
from .batch import Batch, Given
from .channel import Channel, Sent

_MOST_BATCHES = 4


class Routed(NamedTuple):
    """A batch whose ids are on their way to the owners."""

    batch: Batch
    sent: dict[Channel, Sent]


class _Waiting(NamedTuple):
    # The same on all ranks for the same call of `prefetch`, and never 0.
    number: int
    # It is kept, so that no other tensors get the `id` of its own.
    given: Given
    stamp: object
    routed: Routed
    event: Any


class Prefetched:
    """On a GPU the work runs on a stream of its own, beside that of the present step."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._waiting: deque[_Waiting] = deque(maxlen=_MOST_BATCHES)

    def run(
        self, route: Callable[[], Routed | None], inputs: list[Tensor]
    ) -> tuple[Routed | None, Any]:
        """Returns what `route` does, and an event that follows it. It reads the `inputs`."""
        # The batch may be used in another mode than this call's.
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                return route(), None
            # A batch from the host waits for nothing that is queued on the GPU.
            if any(own.is_cuda for own in inputs):
                self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            record_stream(inputs, self._stream)
            with torch.cuda.stream(self._stream):
                return route(), self._stream.record_event()

    def add(self, number: int, given: Given, routed: Routed, event: Any) -> None:
        self._waiting.append(_Waiting(number, given, _stamp(given), routed, event))

    def take(self, given: Given) -> tuple[int, Routed | None]:
        """The batch of these tensors, unless they have been written since, and its number."""
        stamp = _stamp(given) if self._waiting else None
        for index, own in enumerate(self._waiting):
            if own.stamp == stamp:
                del self._waiting[index]
                if self._stream is not None:
                    present = torch.cuda.current_stream(self._stream.device)
                    present.wait_event(own.event)
                    record_stream(_tensors_of(own.routed), present)
                return own.number, own.routed
        return 0, None


def _stamp(given: Given) -> object:
    tensors = given.indices, given.bounds
    return given.keys, *((id(own), own.is_inference() or own._version) for own in tensors)


def _tensors_of(routed: Routed) -> list[Tensor]:
    leaves = _private.tree_leaves((routed.batch, *routed.sent.values()))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
