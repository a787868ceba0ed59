"""Adds up the sparse gradients of a table that one compiled graph looks up several times.

The compiler cannot trace autograd's own sum of sparse tensors. So each lookup's backward leaves
its rows here, and the last one to run gives autograd all of them.
"""

from typing import Any

import torch
from torch import Tensor

from .._lookup.gradients import to_sparse_tensor
from .._private import is_fake, will_execute_node
from .._tables.attached import Attachment


class SparseSum(Attachment):
    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._waiting: list[Any] = []
        self._pieces: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def join(table: Tensor, node: Any) -> "SparseSum":
        """The sum that a lookup's autograd node will add to."""
        own = SparseSum(table.shape[0])
        if not is_fake(table):
            return own
        shared: SparseSum = vars(table).setdefault("_cuembed_sum", own)
        shared._waiting.append(node)
        return shared

    def add(self, node: Any, rows: Tensor, values: Tensor) -> Tensor | None:
        self._pieces.append((rows, values))
        self._waiting = [other for other in self._waiting if other is not node]
        if any(map(will_execute_node, self._waiting)):
            return None
        pieces, self._pieces = self._pieces, []
        if len(pieces) == 1:
            return to_sparse_tensor(rows, values, self._num_rows)
        rows, values = (torch.cat(each) for each in zip(*pieces, strict=True))
        return to_sparse_tensor(rows, values, self._num_rows, are_distinct=False)
