from collections.abc import Iterable

from .. import _core
from .._arguments import stream_handle, wants_nan
from .._frameworks import FRAMEWORKS
from .._types import Array, ArrayLike, Stream, SupportsDLPack


def members(operation: str, name: str, given: Iterable[object]) -> list[Array]:
    # Iterating over an array would take its rows for the members.
    if hasattr(given, "__dlpack__") or not hasattr(given, "__iter__"):
        raise TypeError(
            f"{operation}: {name} has type {type(given).__name__}, expected a list with an entry "
            "for each member of the group"
        )
    return list(given)


def group_index_select(
    inputs: Iterable[SupportsDLPack],
    indices: Iterable[ArrayLike],
    *,
    nan_if_bad: bool | None = None,
    stream: Stream | None = None,
) -> list[Array]:
    """`[inputs[0][indices[0]], inputs[1][indices[1]], ...]`, in one launch.

    Args:
        inputs: Arrays of `[rows, width]` on one device. They may differ in shape and float type.
            They are never copied, so each row must be contiguous.
        indices: For each input, one axis of row numbers, of any length.
        nan_if_bad: On a GPU a bad index gives NaN, not zeros, as it does by default under
            `torch.inference_mode()`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        For each input, `[len(indices[i]), width]` of its type, in the first input's framework.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        IndexError: An index is bad. On a GPU, `synchronize` or the next call on the stream raises
            the error.
    """
    name = "group_index_select"
    return _core.group_index_select(
        FRAMEWORKS,
        members(name, "inputs", inputs),
        members(name, "indices", indices),
        wants_nan(nan_if_bad),
        stream_handle(stream),
    )


def group_index_add(
    targets: Iterable[SupportsDLPack],
    indices: Iterable[ArrayLike],
    values: Iterable[ArrayLike],
    *,
    stream: Stream | None = None,
) -> None:
    """Adds `values[i][p]` to row `indices[i][p]` of `targets[i]`, in place, for every `i` and `p`.

    The values of one row are summed first, in float32 (float64 for such values), so the row is
    rounded once, and the same inputs always give the same bits.

    Args:
        targets: Arrays of `[rows, width]` on one device, no two of which share memory. They may
            differ in shape and float type.
        indices: For each target, one axis of row numbers, of any length. They may repeat.
        values: For each target, `[len(indices[i]), width]`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        IndexError: An index is bad, and nothing has been added. On a GPU, `synchronize` or the next
            call on the stream raises the error.
    """
    name = "group_index_add"
    _core.group_index_add(
        FRAMEWORKS,
        members(name, "targets", targets),
        members(name, "indices", indices),
        members(name, "values", values),
        False,
        stream_handle(stream),
    )


def add_onto_zeros(targets: list[Array], indices: list[Array], values: list[Array]) -> None:
    """`group_index_add` for targets that have just been cleared, and so need not be read."""
    _core.group_index_add(FRAMEWORKS, targets, indices, values, True, None)
