"""The tensor that stands in a table's `.grad`, so that all that uses gradients finds it."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._private import never_compiled
from .._tables.memoryless import Memoryless
from .queue import Queue, SharedValue
from .values import Dense, Layout, Value, as_dense, replaced, take

View = Callable[[Tensor], Tensor]


class QueuedGrad(Memoryless):
    """Acts as the dense gradient, or as a view of it, and has no memory of its own.

    Element-wise results and copies are of this class too, each with a queue of its own.
    """

    _queue: Queue
    # Set on the one tensor that stands for its table in that value, and on no view or alias of it.
    _shared: SharedValue | None = None
    # A view is these rows of the gradient, or all, with each of the view operations applied.
    _row_range: range | None = None
    _views: tuple[View, ...] = ()
    _dispatch: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]

    @staticmethod
    def __new__(cls: Any, queue: Queue, like: Tensor | None = None) -> "QueuedGrad":
        """`like` has the shape and the strides of a view."""
        shape, dtype, device, dynamic = queue.layout
        shape = shape if dynamic is None else torch.Size([0, shape[1]])
        layout = (shape,) if like is None else (like.shape, like.stride(), like.storage_offset())
        grad: QueuedGrad = cls._of(*layout, dtype=dtype, device=device)
        grad._queue = queue
        return grad

    # In a compiled function that calls backward, the compiler would otherwise trace this.
    @classmethod
    @never_compiled
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    def _read(self, dtype: torch.dtype) -> Tensor:
        """A dense tensor for one operation to read."""
        return self._viewed(take(self._queue.read(), self._queue.layout, self._rows(), dtype))

    def _open(self) -> tuple[Tensor, Callable[[], None]]:
        """A dense tensor for one operation to write, and what to call afterwards."""
        queue, rows = self._queue, self._rows()
        value, layout = queue.read(), queue.layout
        if rows is None:
            queue.write(dense := as_dense(value, layout))
            return self._viewed(dense.values), lambda: None
        block = take(value, layout, rows, layout.stored_type())
        return self._viewed(block), lambda: queue.write(replaced(value, layout, rows, block))

    def _rows(self) -> Tensor | None:
        if (rows := self._row_range) is None:
            return None
        return torch.arange(len(rows), device=self.device) * rows.step + rows.start

    def _viewed(self, block: Tensor) -> Tensor:
        for view in self._views:
            block = view(block)
        return block

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """`module.to()` sets this, to move or convert a gradient."""
        if not isinstance(values, QueuedGrad):
            if values.dim() != 2 or values.layout != torch.strided:
                raise TypeError("the data of a table's gradient must be a dense matrix")
            layout = Layout.of(values)
            values = holding(layout, Dense(values.detach().to(layout.stored_type()).contiguous()))
        Tensor.data.__set__(self, values)
        if self._shared is not None:
            self._shared.is_whole = False
        self._queue, self._row_range, self._views = values._queue, values._row_range, values._views

    def to_dense(self, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        """Always a copy, even of a gradient that is dense."""
        dense = self._read(dtype or self.dtype)
        return dense.clone() if isinstance(self._queue.read(), Dense) else dense

    def numel(self) -> int:
        """A dynamic table's counts as one row, since TorchRec's clipping skips an empty one."""
        is_dynamic = is_queued(self) and self._queue.layout.dynamic is not None
        return self.shape[1] if is_dynamic else Tensor.numel(self)

    # PyTorch's own versions of these need the tensor to have memory.
    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.to_dense().numpy(force=force)
        # It is a copy, so a write to it would be lost.
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self.to_dense().__dlpack__(**options)

    def __repr__(self) -> str:
        if not is_queued(self) or not self.is_floating_point():
            return repr(self.to_dense())
        return f"<queued gradient of {tuple(self.shape)}, {self.dtype}, on {self.device}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(repr(self), spec)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().clone().__reduce_ex__(protocol)


def is_queued(given: object) -> bool:
    """Whether it is a whole queued gradient, and no view of one."""
    return isinstance(given, QueuedGrad) and given._row_range is None and not given._views


def holding(layout: Layout, value: Value) -> QueuedGrad:
    queue = Queue(layout)
    queue.write(value)
    return QueuedGrad(queue)
