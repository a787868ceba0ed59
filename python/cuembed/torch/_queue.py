"""A table's gradient between backward and a fused optimizer's step.

It stands in the parameter's `.grad`, so that all that clears, unscales or clips gradients finds it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._backward import backward
from .._sparse_grad import SparseGrad
from .._transpose import transpose
from ._lookup import Gradients, is_capturing, to_dense, wide_type
from ._sets import BoundSet

aten = torch.ops.aten


class Queue:
    """The sum of its `terms`, each a lookup's gradients and this table's place among them.

    Once something has asked for every element, it is `dense` instead.
    """

    __slots__ = ("dense", "owner", "place", "table", "terms")

    def __init__(self, table: Tensor, owner: BoundSet | None, place: int) -> None:
        # Only for its shape, type and device.
        self.table = table
        self.owner = owner
        self.place = place
        self.terms: list[tuple[Gradients, int]] = []
        self.dense: Tensor | None = None

    def add(self, gradients: Gradients, place: int) -> None:
        if self.dense is None:
            self.terms.append((gradients, place))
        else:
            _add_to(self.dense, gradients.widened()[place])

    def stored(self) -> SparseGrad | Tensor:
        """What `apply` takes. Its rows may repeat."""
        if self.dense is not None:
            return self.dense
        return _joined([gradients.widened()[place] for gradients, place in self.terms], self.table)

    def densify(self) -> Tensor:
        stored = self.stored()
        if isinstance(stored, SparseGrad):
            self.dense, self.terms = to_dense(stored, self.table.dtype), []
        return self.dense

    def elements(self) -> Tensor:
        """All that may differ from zero."""
        stored = self.stored()
        if not isinstance(stored, SparseGrad):
            return stored
        if len(self.terms) == 1:
            return stored.values
        t = transpose(stored.rows, num_rows=len(self.table), mode="concat", padding_idx=-1)
        capacity = len(stored.rows) if is_capturing(self.table) else None
        return backward(stored.values, t, compressed=True, capacity=capacity).values


def from_rows(rows: Tensor, values: Tensor, faulty: Tensor | None, num_rows: int) -> SparseGrad:
    """For `apply`, which adds up rows that repeat and needs no count."""
    mark = rows.new_zeros((), dtype=torch.int32) if faulty is None else faulty
    return SparseGrad(rows, values, None, mark, num_rows, True)


def _joined(grads: Sequence[SparseGrad], table: Tensor) -> SparseGrad:
    if len(grads) == 1:
        return grads[0]
    if not grads:
        values = table.new_empty(0, table.shape[1], dtype=wide_type(table.dtype))
        return from_rows(table.new_empty(0, dtype=torch.int64), values, None, len(table))
    return from_rows(
        torch.cat([grad.rows for grad in grads]),
        torch.cat([grad.values for grad in grads]),
        torch.stack([grad._faulty for grad in grads]).amax(),
        len(table),
    )


def _add_to(dense: Tensor, grad: SparseGrad) -> None:
    t = transpose(grad.rows, num_rows=len(dense), mode="concat", padding_idx=-1)
    backward(grad.values, t, out=dense, accumulate=True)


def factors_of(queues: Sequence[Queue]) -> list[Tensor]:
    """Tensors that scale exactly these gradients when each is scaled once, in place."""
    uses = Counter(gradients for queue in queues for gradients, _ in queue.terms)
    whole = [
        gradients
        for gradients, count in uses.items()
        if gradients.can_be_fused()
        and count == (len(gradients.sorted.owner.tables) if gradients.sorted.owner else 1)
    ]
    factors = [gradients.own_grad_output() for gradients in whole]
    for queue in queues:
        factors += [g.widened()[place].values for g, place in queue.terms if g not in whole]
        if queue.dense is not None:
            factors.append(queue.dense)
    return factors


class QueuedGrad(Tensor):
    """Acts as the dense gradient. Scaling, norms and zeroing do not make it store one."""

    _queue: Queue

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, queue: Queue) -> "QueuedGrad":
        table = queue.table
        grad: QueuedGrad = Tensor._make_wrapper_subclass(
            cls, table.shape, dtype=table.dtype, device=table.device
        )
        grad._queue = queue
        return grad

    def __repr__(self) -> str:
        return f"<queued gradient of {tuple(self.shape)}, {self.dtype}, on {self.device}>"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As in `module.to()`."""
        Tensor.data.__set__(self, values)
        if isinstance(values, QueuedGrad):
            self._queue = values._queue
        else:
            self._queue = Queue(values, None, 0)
            self._queue.dense = values

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        stored = self._queue.stored()
        return to_dense(stored, self.dtype) if isinstance(stored, SparseGrad) else stored

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.to_dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func in _SHORTCUTS:
            result = _SHORTCUTS[func](func, *args, **options)
            if result is not NotImplemented:
                return result
        dense_args, options = tree_map_only(
            cls, lambda grad: grad._queue.densify(), (args, options)
        )
        return func(*dense_args, **options)


def _alias(_: Any, grad: QueuedGrad) -> Tensor:
    return QueuedGrad(grad._queue)


def _zero(_: Any, grad: QueuedGrad) -> Tensor:
    grad._queue.terms, grad._queue.dense = [], None
    return grad


def _scale(func: Any, grad: Tensor, factor: Any) -> Any:
    if not isinstance(grad, QueuedGrad) or getattr(factor, "ndim", 0) != 0:
        return NotImplemented
    for part in factors_of([grad._queue]):
        func(part, factor)
    return grad


def _scale_each(func: Any, grads: list[Tensor], *factor: Any) -> None:
    plain = [grad for grad in grads if not isinstance(grad, QueuedGrad)]
    parts = factors_of([grad._queue for grad in grads if isinstance(grad, QueuedGrad)])
    # One type at a time, as these functions need.
    for dtype in {part.dtype for part in plain + parts}:
        func([part for part in plain + parts if part.dtype == dtype], *factor)


def _norm(func: Any, grad: QueuedGrad, order: float = 2, *axes: Any, **options: Any) -> Any:
    if any(axes) or order <= 0:
        return NotImplemented
    elements = grad._queue.elements()
    dtype = options.get("dtype") or grad.dtype
    # The largest of nothing is an error.
    return (func(elements, order) if elements.numel() else elements.new_zeros(())).to(dtype)


def _norm_each(_: Any, grads: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(grad, order, dtype=dtype) for grad in grads]


_SHORTCUTS: dict[Any, Any] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.zero_.default: _zero,
    aten.mul_.Tensor: _scale,
    aten.div_.Tensor: _scale,
    aten._foreach_mul_.Tensor: _scale_each,
    aten._foreach_mul_.Scalar: _scale_each,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _scale_each,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norm_each,
}


def enqueue(parameter: Tensor, gradients: Gradients, place: int) -> None:
    """Adds a lookup's gradient to `parameter.grad`."""
    grad = parameter.grad
    if not isinstance(grad, QueuedGrad):
        owner = gradients.sorted.owner
        queue = Queue(owner.tables[place] if owner else parameter.detach(), owner, place)
        if grad is not None:
            queue.dense = grad.to_dense().contiguous()
        grad = parameter.grad = QueuedGrad(queue)
    grad._queue.add(gradients, place)
