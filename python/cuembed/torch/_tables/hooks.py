"""Tells whether any of many tables has a hook, without asking each of them in every step."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _private
from .attached import Changes


class _CountedHooks(OrderedDict[int, Any]):
    """PyTorch registers a table's hooks in the dict that it finds there, so this one sees them."""

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        Changes.count += 1

    def __del__(self) -> None:
        # Another dict may have taken its place.
        Changes.count += 1


def steps_in_backward(table: Tensor) -> bool:
    """Whether `apply_optimizer_in_backward` needs its `AccumulateGrad` node to run."""
    return hasattr(table, "_in_backward_optimizers")


def watch_for_hooks(tables: Iterable[Tensor]) -> bool:
    """False if a table has a hook. Otherwise, `Changes.count` rises before any gets one."""
    for table in tables:
        # The optimizer that is made for such a table has raised the count.
        if steps_in_backward(table):
            return False
        for descriptor in (_private.backward_hooks, _private.post_accumulate_hooks):
            if hooks := descriptor.__get__(table):
                return False
            if not isinstance(hooks, _CountedHooks):
                descriptor.__set__(table, _CountedHooks())
    return True
