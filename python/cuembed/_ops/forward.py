from __future__ import annotations

from typing import TYPE_CHECKING, Literal, SupportsIndex, overload

from .. import _core
from .._arguments import dtype_name, stream_handle, wants_nan
from .._frameworks import FRAMEWORKS
from .._tables.base import WrappedTable
from .._tables.cached import CachedTable
from .._tables.dynamic import DynamicTable
from .._tables.quantized import QuantizedTable
from .._types import Array, ArrayLike, DType, ForwardOptions, Mode, Stream, SupportsDLPack
from .transpose import Transposed

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def forward(
    table: SupportsDLPack | CachedTable | DynamicTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    return_transpose: Literal[True],
    **options: Unpack[ForwardOptions],
) -> tuple[Array, Transposed]: ...


@overload
def forward(
    table: SupportsDLPack | CachedTable | DynamicTable | QuantizedTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    return_transpose: bool = False,
    **options: Unpack[ForwardOptions],
) -> Array: ...


def forward(
    table: SupportsDLPack | CachedTable | DynamicTable | QuantizedTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    bag_ids: ArrayLike | None = None,
    batch_size: SupportsIndex | None = None,
    partial: bool = False,
    nan_if_bad: bool | None = None,
    out: SupportsDLPack | None = None,
    out_dtype: DType | None = None,
    sum_dtype: DType | None = None,
    return_transpose: bool = False,
    stream: Stream | None = None,
) -> Array:
    """Looks rows up in a table and pools each bag of them.

    Bags come in one of three layouts:

    - fixed: `indices` of shape `[..., hotness]`, whose last axis is pooled;
    - CSR: `indices` `[nnz]` and `offsets` `[batch + 1]`, from 0 to `nnz`, never falling;
    - COO: `indices` `[nnz]`, `bag_ids` `[nnz]` in any order, and `batch_size`.

    Args:
        table: `[num_rows, width]` of float32, float16, bfloat16 or float64. It is never copied, so
            each row must be contiguous. Or a `QuantizedTable`, whose type counts as float32 and
            which has no transpose. Or a `CachedTable` or a `DynamicTable`; results then follow the
            indices' framework.
        indices: Row numbers, or a `DynamicTable`'s raw ids, as an integer array on the table's
            device or as a list.
        offsets: Bag `b` is `indices[offsets[b]:offsets[b + 1]]`.
        mode: `"sum"`, `"mean"` or `"max"` pool, and give zeros for an empty bag. A mean divides by
            the total of the weights, and is zero where that is. `"concat"` is the plain lookup, for
            indices of any shape.
        weights: One factor for each index, in the shape of `indices`. Not for `"max"`.
        padding_idx: Indices equal to this count as absent. It is compared as given, so -1 works.
        bag_ids: The bag of each index.
        batch_size: The number of bags. Needed with `bag_ids`, and checked in every layout.
        partial: Lets `offsets` cover only a part of `indices`.
        nan_if_bad: For serving. On a GPU, a bag with a bad index gives NaN, and so do all bags if
            an offset or a bag id is bad. It is the default under `torch.inference_mode()`, and
            always holds for a `QuantizedTable`.
        out: An array to write the result to.
        out_dtype: The result's type when there is no `out`; by default the table's.
        sum_dtype: A 16-bit table's own type, to sum in it. By default sums run in float32 (float64
            for such a table) and are rounded once.
        return_transpose: Also make the transpose that `backward` needs. Only with this does a
            `DynamicTable` admit new ids.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[batch, width]`, or `indices.shape[:-1] + (width,)` for fixed bags, or
        `indices.shape + (width,)` for `"concat"`, in the table's framework and on its device. With
        `return_transpose`, that and the transpose.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        IndexError, ValueError: An index, or an offset or bag id, is bad. On a GPU the entry counts
            as absent or gives NaN, and `synchronize` or the stream's next call raises the error.
    """
    nan = wants_nan(nan_if_bad)
    # The tests are written out to save four Python calls, which a small lookup notices.
    result = _core.forward(
        FRAMEWORKS,
        table._bound if isinstance(table, WrappedTable) else table,
        (indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial, nan),
        out,
        None if out_dtype is None else dtype_name(out_dtype),
        None if sum_dtype is None else dtype_name(sum_dtype),
        bool(return_transpose),
        None if stream is None else stream_handle(stream),
    )
    return (result[0], Transposed(result[1])) if return_transpose else result
