from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._tables.devices import beside
from .._tables.dynamic import DynamicTable
from .._tables.id_listing import held, listing_of
from .._tables.quantized import QuantizedTable
from .._types import Array, ArrayLike, Stream, SupportsDLPack

Metric: TypeAlias = Literal["dot", "cosine"]


def top_k(
    table: SupportsDLPack | QuantizedTable | DynamicTable,
    queries: ArrayLike,
    k: SupportsIndex,
    *,
    metric: Metric = "dot",
    allow: ArrayLike | None = None,
    exclude: tuple[ArrayLike, ArrayLike] | None = None,
    return_count: bool = False,
    stream: Stream | None = None,
) -> tuple[Array, ...]:
    """The `k` rows that score best against each query, exactly, for scores summed in float32.

    Args:
        table: `[num_rows, width]` of any float type, which is never copied, or a `QuantizedTable`.
            Or a `DynamicTable`, whose ids stand for its rows: ties and `allow` follow `ids()`, an
            excluded id that it lacks is ignored, and results come in the queries' framework. It
            waits for the GPU if the ids may have changed.
        queries: `[width]` or `[batch, width]`, of any float type. They are not rounded to a 16-bit
            table's, and only those of its own type run on tensor cores.
        k: The results for each query. It may exceed the number of rows.
        metric: `"dot"` or `"cosine"`. A zero vector's cosine is 0.
        allow: `[num_rows]` of bools, false for the rows that no query may get.
        exclude: `(indices, offsets)`, with `batch + 1` offsets: a bag of rows that each query may
            not get, in any order.
        return_count: Also returns each query's number of real results.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        Float32 scores and int64 rows, each `[k]` or `[batch, k]`, in the table's framework and on
        its device. Scores fall, with the lower row first among equals, and NaN after all numbers.
        Where fewer than `k` rows remain, the rest have row -1 and score -inf.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device, or `k` is negative.
        IndexError: An excluded row is outside the table. On a GPU, a later call raises it.
    """
    is_cosine = names_cosine(metric)
    indices, offsets = split_exclusions(exclude)
    handle = stream_handle(stream)

    def search(
        rows: Any, like: Array, ids: Array = None, row_numbers: Array = None
    ) -> tuple[Any, ...]:
        mask = _mask_beside(like, allow) if isinstance(allow, list | tuple) else allow
        filters = mask, indices, offsets, ids, row_numbers
        return _core.top_k(
            FRAMEWORKS, rows, queries, k, is_cosine, filters, bool(return_count), handle
        )

    if isinstance(table, QuantizedTable):
        return search(table._bound, table.data, table.ids)
    if not isinstance(table, DynamicTable):
        return search(table, table)
    with held([bound := table._bound]):
        return search(bound, bound.example, *listing_of(bound, handle)[:2])


def names_cosine(metric: object) -> bool:
    if not isinstance(metric, str) or metric not in ("dot", "cosine"):
        error = ValueError if isinstance(metric, str) else TypeError
        raise error(f"top_k: metric is {metric!r}, expected 'dot' or 'cosine'")
    return metric == "cosine"


def split_exclusions(exclude: object) -> tuple[Any, Any]:
    if exclude is None:
        return None, None
    # A list of two lists could as well be two queries' bags.
    if not isinstance(exclude, tuple) or len(exclude) != 2 or any(part is None for part in exclude):
        raise TypeError(
            f"top_k: exclude is a {type(exclude).__name__}, expected a tuple of two arrays, "
            "(indices, offsets)"
        )
    return exclude


def _mask_beside(like: Array, items: Any) -> Array:
    """A list of bools as an array on the device of `like`, unless that is no array."""
    mask = np.asarray(items, dtype=None if len(items) else bool)
    return mask if FRAMEWORKS[type(like)][0] is None else beside(like, mask)
