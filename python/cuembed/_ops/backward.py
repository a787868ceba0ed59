from typing import Literal, SupportsIndex, overload

from .. import _core
from .._arguments import dtype_name, stream_handle
from .._frameworks import FRAMEWORKS
from .._tables.cached import CachedTable
from .._types import Array, ArrayLike, DType, Mode, Stream, SupportsDLPack
from .sparse_grad import SparseGrad
from .transpose import Transposed, snapshot_of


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
    snapshot = snapshot_of("backward", t)
    check_form(compressed, capacity, out, accumulate)
    dtype, handle = dtype_name(out_dtype), stream_handle(stream)
    if compressed:
        parts = _core.backward_compressed(
            FRAMEWORKS, grad_output, snapshot, capacity, dtype, handle
        )
        return SparseGrad(*parts, t.num_rows, capacity is not None)
    return _core.backward(FRAMEWORKS, grad_output, snapshot, out, bool(accumulate), dtype, handle)


def check_form(compressed: bool, capacity: object, out: object, accumulate: bool) -> None:
    if compressed and (out is not None or accumulate):
        raise ValueError("backward: out and accumulate are not for a compressed gradient")
    if capacity is not None and not compressed:
        raise ValueError("backward: capacity needs compressed=True")
    if accumulate and out is None:
        raise ValueError("backward: accumulate needs an out to add to")


def weights_grad(
    grad_output: ArrayLike,
    table: SupportsDLPack | CachedTable,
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
    handle = stream_handle(stream)
    if isinstance(table, CachedTable):
        return _core.cached_weights_grad(FRAMEWORKS, grad_output, table._bound, batch, handle)
    return _core.weights_grad(FRAMEWORKS, grad_output, table, batch, handle)
