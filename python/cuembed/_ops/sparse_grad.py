from __future__ import annotations

from numbers import Real
from typing import SupportsFloat

import numpy as np

from .. import _core
from .._arguments import dtype_name, stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Array, Stream
from .transpose import transpose

_UNUSED_ROW = -1


class SparseGrad:
    """The gradient of the rows that a batch names, from `backward(..., compressed=True)`.

    `a + b` adds two gradients of one table, and `a * scalar` scales one; the scalar may be a 0-d
    array. Both work on the framework's current stream.

    With a `capacity`, the rows past `count` are -1 and their values zero. As an index, -1 would
    name the table's last row, so such a gradient is for an optimizer's `apply`, which skips them.
    """

    # The name in stored pickles, which `torch.load` compares with that of an allowed class.
    __module__ = "cuembed._sparse_grad"
    __slots__ = ("_count", "_faulty", "_has_capacity", "_num_rows", "_rows", "_values")

    # Makes NumPy's scalars leave `scalar * gradient` to __rmul__.
    __array_ufunc__ = None

    def __init__(
        self,
        rows: Array,
        values: Array,
        count: Array,
        faulty: Array,
        num_rows: int,
        has_capacity: bool,
        /,
    ) -> None:
        self._rows = rows
        self._values = values
        self._count = count
        self._faulty = faulty  # 0-d, and not 0 if the gradient was made from bad input
        self._num_rows = num_rows
        self._has_capacity = has_capacity

    @property
    def rows(self) -> Array:
        """The row numbers, ascending and distinct."""
        return self._rows

    @property
    def values(self) -> Array:
        """`[len(rows), width]`: the gradient of each of `rows`."""
        return self._values

    @property
    def count(self) -> Array:
        """The rows in use, as a 0-d array on the gradient's device."""
        return self._count

    @property
    def shape(self) -> tuple[int, int]:
        """The table's shape."""
        return self._num_rows, self._values.shape[1]

    def to_dense(self, *, stream: Stream | None = None) -> Array:
        """The full gradient, with zeros in the other rows."""
        handle = stream_handle(stream)
        t = self._sort(self._rows, handle)
        return _core.backward(FRAMEWORKS, None, self._values, t, (None,), False, None, handle)[0]

    def norm(self, *, stream: Stream | None = None) -> Array:
        """The 2-norm of all values, as a 0-d float32 array (float64 for such values)."""
        values = self._values
        adapter = FRAMEWORKS.adapter_of(values)

        def compute() -> Array:
            wide = adapter.astype(values, "widest")
            root = adapter.namespace(values).sqrt(adapter.namespace(values).sum(wide * wide))
            return adapter.astype(root, self._wide_type())

        return _core.run_on_device_of(FRAMEWORKS, "norm", values, compute, stream_handle(stream))

    def __add__(self, other: SparseGrad) -> SparseGrad:
        """Waits once for the count, unless either gradient has a capacity; the sum then has one."""
        if not isinstance(other, SparseGrad):
            return NotImplemented
        adapter = FRAMEWORKS.adapter_of(self._values)
        if self.shape != other.shape:
            raise ValueError(f"cannot add gradients of shapes {self.shape} and {other.shape}")
        if (here := self._location()) != (there := other._location()):
            raise ValueError(f"cannot add gradients on {here} and on {there}")
        rows = adapter.concatenate(self._rows, other._rows)
        values = adapter.concatenate(self._values, other._values)
        has_capacity = self._has_capacity or other._has_capacity
        capacity = min(rows.shape[0], self._num_rows) if has_capacity else None
        [(rows, values, count, faulty, _)] = _core.backward_compressed(
            FRAMEWORKS, None, values, self._sort(rows, None), (capacity,), None, None
        )
        # On 0-d arrays NumPy's `|` gives a scalar, and `astype` makes that an array again.
        faulty = adapter.astype(faulty | self._faulty | other._faulty, "int32")
        return SparseGrad(rows, values, count, faulty, self._num_rows, has_capacity)

    def __mul__(self, scalar: SupportsFloat) -> SparseGrad:
        if isinstance(scalar, Real):
            scalar = float(scalar)
        elif getattr(scalar, "shape", None) != () or "complex" in str(getattr(scalar, "dtype", "")):
            return NotImplemented
        adapter = FRAMEWORKS.adapter_of(self._values)
        with np.errstate(invalid="ignore"):
            scaled = adapter.astype(self._values, self._wide_type()) * scalar
        if self._has_capacity:
            # An infinite factor must not turn the zeros of unused rows into NaN.
            in_use = self._rows[:, None] != _UNUSED_ROW
            scaled = adapter.namespace(scaled).where(in_use, scaled, 0.0)
        values = adapter.astype(scaled, self._type())
        return SparseGrad(
            self._rows, values, self._count, self._faulty, self._num_rows, self._has_capacity
        )

    __rmul__ = __mul__

    def __repr__(self) -> str:
        size = "capacity" if self._has_capacity else "count"
        return f"<cuembed.SparseGrad of {self.shape}, {self._type()}, {size} {self._rows.shape[0]}>"

    def _sort(self, rows: Array, stream: int | None) -> _core.Transposed:
        """A transpose under which `backward` adds each value to its row."""
        return transpose(
            rows, num_rows=self._num_rows, mode="concat", padding_idx=_UNUSED_ROW, stream=stream
        )._bound

    def _type(self) -> str:
        return str(dtype_name(self._values.dtype))

    def _wide_type(self) -> str:
        return "float64" if self._type() == "float64" else "float32"

    def _location(self) -> str:
        framework = type(self._values).__module__.partition(".")[0]
        return f"{getattr(self._values, 'device', 'cpu')} ({framework})"
