"""Makes table sets and optimizer state follow a table that `.to()` moves or converts."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from .attached import announce_table_leaves
from .fused import fused_of
from .sets import forget_moved_sets
from .wrapped import TracedWeight

_is_moving = ContextVar("is_moving", default=False)


class TableModule(nn.Module):
    """Table sets and optimizers hold a table's memory, and must release it when that moves."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        announce_table_leaves(self)
        # Only the outermost module acts, once all of a collection's tables have moved.
        if _is_moving.get():
            return self._apply_to_all(fn, recurse)
        token = _is_moving.set(True)
        try:
            self._apply_to_all(fn, recurse)
        finally:
            _is_moving.reset(token)
        tables = list(self.parameters())
        forget_moved_sets(tables)
        by_optimizer: dict[Any, list[Tensor]] = {}
        for table in tables:
            if fused := fused_of(table):
                fused.set_grads = None
                for optimizer in fused.optimizers():
                    by_optimizer.setdefault(optimizer, []).append(table)
        for optimizer, own in by_optimizer.items():
            optimizer._prepare_state(own)
        return self

    def _apply_to_all(self, fn: Any, recurse: bool) -> Any:
        weight = self._parameters.get("weight")
        if not isinstance(weight, TracedWeight):
            return super()._apply(fn, recurse)
        # PyTorch would swap it with another tensor, which fails once the model has been compiled.
        self._parameters["weight"] = None
        try:
            weight = weight._applied(fn)
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight
