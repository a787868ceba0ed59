"""What follows a module's tables when `.to()` moves or converts them."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from .fused import fused_of
from .sets import forget_moved_sets

_is_moving = ContextVar("is_moving", default=False)


class TableModule(nn.Module):
    """Sets and optimizers hold a table's memory, and must let go of it when the table moves."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # A collection is whole again only when the last of its tables has moved.
        if _is_moving.get():
            return super()._apply(fn, recurse)
        token = _is_moving.set(True)
        try:
            super()._apply(fn, recurse)
        finally:
            _is_moving.reset(token)
        tables = list(self.parameters())
        forget_moved_sets(tables)
        by_optimizer: dict[Any, list[Tensor]] = {}
        for table in tables:
            if (claim := fused_of(table)) and (optimizer := claim.optimizer()):
                by_optimizer.setdefault(optimizer, []).append(table)
        for optimizer, own in by_optimizer.items():
            optimizer._prepare_state(own)
        return self
