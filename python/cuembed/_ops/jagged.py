from typing import Literal, SupportsFloat, SupportsIndex, TypeAlias

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Array, ArrayLike, Stream

Keep: TypeAlias = Literal["first", "last"]
PaddingSide: TypeAlias = Literal["right", "left"]


def read_window(operation: str, keep: object, padding_side: object) -> tuple[bool, bool]:
    """Whether the last rows are kept, and whether the padding is on the left."""
    if keep not in ("first", "last"):
        raise ValueError(f"{operation}: keep is {keep!r}, expected 'first' or 'last'")
    if padding_side not in ("right", "left"):
        raise ValueError(
            f"{operation}: padding_side is {padding_side!r}, expected 'right' or 'left'"
        )
    return keep == "last", padding_side == "left"


def dense_to_jagged(
    dense: ArrayLike,
    offsets: ArrayLike,
    *,
    total: SupportsIndex | None = None,
    bag_ids: ArrayLike | None = None,
    keep: Keep = "first",
    padding_side: PaddingSide = "right",
    stream: Stream | None = None,
) -> Array:
    """Lays the sequences of a padded batch end to end, without their padding.

    Args:
        dense: `[batch, length, ...]` of any float or integer type. It is copied only if it has
            8 bits, or if what follows the first two axes is not contiguous.
        offsets: `[batch + 1]`, from 0, never falling. Sequence `b` becomes rows `offsets[b]` up to
            `offsets[b + 1]`; those that `dense` is too short for are zeros.
        total: The last offset. Without it or `bag_ids`, a call on a GPU waits to read it.
        bag_ids: The result of `cuembed.bag_ids(offsets)`. By default each row's sequence is
            searched for in the offsets.
        keep, padding_side: As they were for `jagged_to_dense`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[total, ...]`, in the type and the framework of `dense`.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: An offset or a bag id is bad, or `total` is not the last offset. On a GPU,
            `synchronize` or the next call on the stream raises that.
    """
    window = read_window("dense_to_jagged", keep, padding_side)
    return _core.dense_to_jagged(
        FRAMEWORKS, dense, offsets, total, bag_ids, *window, stream_handle(stream)
    )


def jagged_to_dense(
    values: ArrayLike,
    offsets: ArrayLike,
    max_length: SupportsIndex,
    *,
    pad: SupportsFloat = 0,
    keep: Keep = "first",
    padding_side: PaddingSide = "right",
    stream: Stream | None = None,
) -> Array:
    """Pads or cuts each sequence to one length.

    Args:
        values: `[total, ...]` of any float or integer type; a list counts as float64. It is copied
            only if it has 8 bits, or if what follows the first axis is not contiguous.
        offsets: `[batch + 1]`, from 0 to `total`, never falling. Sequence `b` is
            `values[offsets[b]:offsets[b + 1]]`.
        max_length: The length of every sequence in the result.
        pad: What fills a shorter one up. It is rounded to a float type; an integer type must hold
            it exactly.
        keep: Whether a longer one keeps its `"first"` rows or its `"last"`, the newest.
        padding_side: Whether the padding is on the `"right"` of a shorter one or on its `"left"`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[batch, max_length, ...]`, in the type and the framework of `values`.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: An offset is bad. On a GPU, `synchronize` or the next call on the stream raises
            that.
    """
    window = read_window("jagged_to_dense", keep, padding_side)
    return _core.jagged_to_dense(
        FRAMEWORKS, values, offsets, max_length, pad, *window, stream_handle(stream)
    )


def bag_ids(
    offsets: ArrayLike, *, total: SupportsIndex | None = None, stream: Stream | None = None
) -> Array:
    """The bag or sequence of each position: offsets `[0, 2, 2, 3]` give `[0, 0, 2]`.

    Args:
        offsets: `[batch + 1]`, from 0, never falling.
        total: The last offset. Without it, a call on a GPU waits to read it.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[total]`: int32 for such offsets, and otherwise the framework's index type.

    Raises:
        TypeError, ValueError: As for `dense_to_jagged`.
    """
    return _core.bag_ids(FRAMEWORKS, offsets, total, stream_handle(stream))
