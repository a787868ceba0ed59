from typing import SupportsFloat, SupportsIndex

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Array, ArrayLike, Stream


def dense_to_jagged(
    dense: ArrayLike,
    offsets: ArrayLike,
    *,
    total: SupportsIndex | None = None,
    bag_ids: ArrayLike | None = None,
    stream: Stream | None = None,
) -> Array:
    """Lays the sequences of a padded batch end to end, without their padding.

    Args:
        dense: `[batch, length, ...]` of any float type. It is copied only if what follows the first
            two axes is not contiguous.
        offsets: `[batch + 1]`, from 0, never falling. Sequence `b` becomes rows `offsets[b]` up to
            `offsets[b + 1]`; those past the length of `dense` are zeros.
        total: The last offset. Without it or `bag_ids`, a call on a GPU waits to read it.
        bag_ids: The result of `cuembed.bag_ids(offsets)`. By default each row's sequence is
            searched for in the offsets.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[total, ...]`, in the type and the framework of `dense`.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: An offset or a bag id is bad, or `total` is not the last offset. On a GPU,
            `synchronize` or the next call on the stream raises that.
    """
    return _core.dense_to_jagged(FRAMEWORKS, dense, offsets, total, bag_ids, stream_handle(stream))


def jagged_to_dense(
    values: ArrayLike,
    offsets: ArrayLike,
    max_length: SupportsIndex,
    *,
    pad: SupportsFloat = 0,
    stream: Stream | None = None,
) -> Array:
    """Pads or cuts each sequence to one length.

    Args:
        values: `[total, ...]` of any float type. It is copied only if what follows the first axis
            is not contiguous.
        offsets: `[batch + 1]`, from 0 to `total`, never falling. Sequence `b` is
            `values[offsets[b]:offsets[b + 1]]`.
        max_length: The length of every sequence in the result. A longer one loses its end.
        pad: What follows a shorter one. It is rounded to the type of `values`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[batch, max_length, ...]`, in the type and the framework of `values`.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: An offset is bad. On a GPU, `synchronize` or the next call on the stream raises
            that.
    """
    return _core.jagged_to_dense(
        FRAMEWORKS, values, offsets, max_length, pad, stream_handle(stream)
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
