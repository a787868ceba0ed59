from typing import SupportsIndex

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._tables.dynamic import DynamicTable
from .._types import Array, ArrayLike, Mode, Stream


class Transposed:
    """A batch of bags sorted by table row, from `transpose` or `forward(return_transpose=True)`.

    It never rereads its inputs, and serves any number of `backward` calls and optimizer
    steps. One from a `TableSet` serves only sets of the same shapes and features.
    """

    __slots__ = ("_bound",)

    def __init__(self, bound: _core.Transposed, /) -> None:
        self._bound = bound

    @property
    def num_rows(self) -> int:
        """The rows of the table, or of all the tables of a set."""
        return self._bound.num_rows

    def to_coo(self, *, stream: Stream | None = None) -> tuple[Array, Array, Array | None]:
        """Lists the entries, without the absent ones. On a GPU this waits for their count.

        It is not for the transpose of a `TableSet`.

        Returns:
            `(rows, bag_ids, weights)`, sorted by row and stable in the input order. The weights are
            what `backward` multiplies by: for a mean, each over its bag's total. They are None for
            any other mode without weights.
        """
        return _core.to_coo(FRAMEWORKS, self._bound, stream_handle(stream))

    def __repr__(self) -> str:
        return f"<cuembed.Transposed for a table of {self.num_rows} rows>"


def bound_transposed(operation: str, t: object) -> _core.Transposed:
    if not isinstance(t, Transposed):
        raise TypeError(
            f"{operation}: t has type {type(t).__name__}, expected the result of cuembed.transpose "
            "or the second result of forward(..., return_transpose=True)"
        )
    return t._bound


def transpose(
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    num_rows: SupportsIndex,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    bag_ids: ArrayLike | None = None,
    batch_size: SupportsIndex | None = None,
    partial: bool = False,
    stream: Stream | None = None,
) -> Transposed:
    """Sorts a batch by table row, for `backward`. It runs on the device of `indices`.

    The bags and the errors are those of `forward`. For `"max"`, whose transpose holds the winners,
    use `forward(..., return_transpose=True)`.

    Args:
        num_rows: The rows of the table, fewer than 2**32 - 1.
    """
    if isinstance(num_rows, DynamicTable):
        raise TypeError(
            "transpose: a DynamicTable has raw ids and no row numbers to sort by; get its "
            "transpose from forward(..., return_transpose=True)"
        )
    batch = (indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial, False)
    return Transposed(_core.transpose(FRAMEWORKS, num_rows, batch, stream_handle(stream)))
