from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, overload

from .. import _core
from .._arguments import dtype_name, stream_handle
from .._frameworks import FRAMEWORKS
from .._tables.base import WrappedTable
from .._tables.cached import CachedTable
from .._tables.dynamic import DynamicTable
from .._types import Array, ArrayLike, DType, Mode, Stream, SupportsDLPack
from .sparse_grad import SparseGrad
from .transpose import Transposed, bound_transposed


@overload
def backward(
    grad_output: ArrayLike,
    t: Transposed,
    *,
    compressed: Literal[True],
    capacity: SupportsIndex | None = None,
    out_dtype: DType | None = None,
    stream: Stream | None = None,
) -> SparseGrad: ...


@overload
def backward(
    grad_output: ArrayLike,
    t: Transposed,
    *,
    compressed: bool = False,
    capacity: SupportsIndex | None = None,
    out: SupportsDLPack | None = None,
    accumulate: bool = False,
    out_dtype: DType | None = None,
    stream: Stream | None = None,
) -> Array: ...


def backward(
    grad_output: ArrayLike,
    t: Transposed,
    *,
    compressed: bool = False,
    capacity: SupportsIndex | None = None,
    out: SupportsDLPack | None = None,
    accumulate: bool = False,
    out_dtype: DType | None = None,
    stream: Stream | None = None,
) -> Array:
    """The gradient of the table, from the gradient of a forward's output.

    Each row is summed in a fixed order, in float32 (float64 for such a gradient), and rounded once.

    Args:
        grad_output: Of the shape of the forward's output, on the device of `t`.
        t: The transpose of that forward's batch.
        compressed: Give a `SparseGrad` of the rows that the batch names. On a GPU, trimming it to
            their count waits once.
        capacity: Give a compressed gradient exactly this many rows, and wait for nothing. Unused
            rows are -1 with zero values, so such a gradient is not for indexing a table with.
        out: An array of `[num_rows, width]` to write the full gradient to.
        accumulate: Add to the named rows of `out`, and leave the others alone.
        out_dtype: The result's type when there is no `out`; by default that of `grad_output`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[num_rows, width]`, all written, or a `SparseGrad`, in the framework of `grad_output`.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: There are more rows than `capacity`. On a GPU, `synchronize` or the next call on
            the stream raises it.
    """
    refuse_dynamic(t)
    grads = backward_each(
        None, grad_output, t, compressed, (capacity,), (out,), accumulate, out_dtype, stream
    )
    return grads[0]


def refuse_dynamic(t: Transposed) -> None:
    if bound_transposed("backward", t).is_dynamic:
        raise TypeError(
            "backward: t is of a DynamicTable, whose rows have no fixed numbers to store a "
            "gradient by; give t to an optimizer's step"
        )


def backward_each(
    table_set: _core.Tables | None,
    grad_output: ArrayLike,
    t: Transposed,
    compressed: bool,
    capacities: tuple[Any, ...],
    outs: tuple[Any, ...],
    accumulate: bool,
    out_dtype: DType | None,
    stream: Stream | None,
) -> Sequence[Any]:
    """The gradient of each table of a table set or, if that is None, of a lone table.

    `capacities` and `outs` have an entry for each table: all None, or none.
    """
    bound = bound_transposed("backward", t)
    has_capacity, has_out = capacities[0] is not None, outs[0] is not None
    if compressed and (has_out or accumulate):
        raise ValueError("backward: out and accumulate are not for a compressed gradient")
    if has_capacity and not compressed:
        raise ValueError("backward: capacity needs compressed=True")
    if accumulate and not has_out:
        raise ValueError("backward: accumulate needs an out to add to")
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    handle = None if stream is None else stream_handle(stream)
    if not compressed:
        return _core.backward(
            FRAMEWORKS, table_set, grad_output, bound, outs, bool(accumulate), dtype, handle
        )
    results = _core.backward_compressed(
        FRAMEWORKS, table_set, grad_output, bound, capacities, dtype, handle
    )
    grads = []
    for fields in results:  # a comprehension would add a Python call
        grads.append(SparseGrad(*fields, has_capacity))
    return grads


def weights_grad(
    grad_output: ArrayLike,
    table: SupportsDLPack | CachedTable | DynamicTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    bag_ids: ArrayLike | None = None,
    batch_size: SupportsIndex | None = None,
    partial: bool = False,
    stream: Stream | None = None,
) -> Array:
    """The gradient of a forward's weights, from the gradient of its output.

    The other arguments and the errors are those of `forward`; `"max"` has no weights. Without
    `weights`, it is the gradient at weights of one. That of a mean includes the change of the
    divisor.

    Returns:
        An array of the shape of `indices`, with zeros for absent entries, in the table's framework.
        It has the type of `weights` if that is an array, and else the table's.
    """
    batch = (indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial, False)
    rows = table._bound if isinstance(table, WrappedTable) else table
    return _core.weights_grad(FRAMEWORKS, grad_output, rows, batch, stream_handle(stream))
