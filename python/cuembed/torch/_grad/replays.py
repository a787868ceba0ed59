"""Tells which gradient a CUDA graph has left, since a replay runs no Python code."""

import itertools
from collections.abc import Callable

import torch

_numbers = itertools.count(1)


def next_number() -> int:
    """Numbers the captured changes of gradients, in the order of their capture."""
    return next(_numbers)


class Replays:
    """Tracks the gradients that one captured operation began, such as a collection's backward.

    Each captured change of them also writes its number to the device. Reading that number says
    whether a replay has run since the last read, and which change was its last.
    """

    def __init__(self, device: torch.device) -> None:
        # This is allocated under capture, so it cannot be initialized. It holds garbage until the
        # first replay, but so do the gradients.
        self._last = torch.empty((), dtype=torch.int64, device=device)
        self._restorers: list[Callable[[], Callable[[int], None] | None]] = []
        # Whether the gradients may differ from what the last captured change left.
        self.may_have_changed = False
        # Whether a second graph reads them, which sees no change made outside the graphs.
        self.is_read_by_graph = False

    def watch(self, restorer: Callable[[], Callable[[int], None] | None]) -> None:
        """`restorer` is a weak reference to what takes a gradient back to a numbered change."""
        self._restorers.append(restorer)

    def record(self, number: int) -> None:
        self._last.fill_(number)

    def catch_up(self) -> None:
        """If a replay has run, resets the gradients to what it left. This waits for the GPU."""
        if number := int(self._last):
            with torch.inference_mode():
                self._last.zero_()
            for restorer in self._restorers:
                if restore := restorer():
                    restore(number)
