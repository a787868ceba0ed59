from __future__ import annotations

import os
import sys
import warnings
import weakref
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from .. import _core
from .._arguments import stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Array, ArrayLike, Stream, SupportsDLPack
from .base import WrappedTable
from .devices import array_on
from .quantized import QuantizedTable, has_raw_ids

_STATS = ("hits", "misses", "bypasses", "prefetches", "evictions", "write_backs")


class CachedTable(WrappedTable):
    """A table in host memory, with its hot rows on the GPU.

    It stands for a table in `forward`, `weights_grad`, `TableSet`, the optimizers, `save`, `load`
    and the modules of `cuembed.torch`, and gives the same bits. Indices and gradients are on
    `device`, and results come in their framework. No lookup or update waits for the GPU.

    `host_table` is up to date only after `flush`. cuembed's own calls see to that when they are
    given it, and so does the cache's deletion.

    Args:
        host_table: `[num_rows, width]` on the CPU. For a GPU it is pinned where it lies, so it
            must fit in RAM. It is never copied, except with a warning if a GPU could not read it.
            Or a `QuantizedTable` on the CPU, which can then only be looked up.
        cache_rows: How many rows to keep on `device`. It is rounded up by less than 32.
        device: `"cuda"` or `"cuda:N"`, which need PyTorch or CuPy to allocate with; or `"cpu"`, for
            a cache in RAM before a memory-mapped table.
        stream: The CUDA stream to set the cache up on; by default the framework's current one.
    """

    __slots__ = ("__weakref__", "_bound", "_device", "_table")

    def __init__(
        self,
        host_table: SupportsDLPack | QuantizedTable,
        cache_rows: SupportsIndex,
        device: object = "cuda",
        *,
        stream: Stream | None = None,
    ) -> None:
        if has_raw_ids(host_table):
            raise TypeError(
                "CachedTable: host_table is looked up by raw ids, but a cache stands only before "
                "numbered rows; keep a DynamicTable on the device, and bound it with max_rows"
            )
        example, self._device = array_on("CachedTable", device)
        if self._device == "cpu":
            example = like_table(host_table, example)
        self._table: Array = host_table if self._device == "cpu" else _aligned(host_table)
        rows = self._table._bound if isinstance(self._table, QuantizedTable) else self._table
        self._bound: _core.Cache = _core.cache(
            FRAMEWORKS, rows, cache_rows, example, stream_handle(stream)
        )
        weakref.finalize(self, _close, self._bound, os.getpid())

    @property
    def host_table(self) -> Array:
        """As it was given. Call `flush` before you read it, and `invalidate` after you write."""
        return self._table

    @property
    def shape(self) -> tuple[int, int]:
        return self._table.shape[0], self._table.shape[1]

    @property
    def dtype(self) -> Any:
        """A quantized table counts as float32."""
        if isinstance(self._table, QuantizedTable):
            return like_table(self._table, np.empty(0, np.float32)).dtype
        return self._table.dtype

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._device

    @property
    def cache_rows(self) -> int:
        """How many rows the cache can hold."""
        return self._bound.slots

    def prefetch(
        self,
        indices: ArrayLike,
        *,
        padding_idx: SupportsIndex | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Starts to fetch the rows of a coming batch. Call it right after this one's forward.

        On a GPU the rows cross the bus beside whatever else the stream does, until the next call
        that uses this table. It evicts no row of the last forward.

        Args:
            indices: Row numbers, of any shape. A bad one is an error, as in `forward`.
            padding_idx: Indices equal to this are skipped.
            stream: The CUDA stream that has the indices; by default the framework's current one.
        """
        batch = (indices, None, "concat", None, padding_idx, None, None, False, False)
        _core.prefetch(FRAMEWORKS, self._bound, batch, stream_handle(stream))

    def flush(self, *, stream: Stream | None = None) -> None:
        """Writes the changed rows and their optimizer state back, and waits. They stay cached."""
        _core.flush(FRAMEWORKS, self._bound, stream_handle(stream))

    def invalidate(self, *, stream: Stream | None = None) -> None:
        """Empties the cache, and waits. Changes since the last `flush` are dropped."""
        _core.invalidate(FRAMEWORKS, self._bound, stream_handle(stream))

    def stats(self, *, stream: Stream | None = None) -> dict[str, int]:
        """What the cache has done since it was made. On a GPU it waits.

        Returns:
            `"hits"` and `"misses"`, which add up to the lookups of `forward`. A row is fetched once
            a batch, so only the first of its lookups misses. `"bypasses"` are the misses that found
            no slot. `"prefetches"`, `"evictions"` and `"write_backs"` count rows.
        """
        counts = _core.cache_stats(FRAMEWORKS, self._bound, stream_handle(stream))
        return dict(zip(_STATS, counts, strict=True))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a CachedTable cannot be copied or pickled, as that would copy its table; use "
            "cuembed.save, or flush() it and take its host_table"
        )

    def __repr__(self) -> str:
        return f"<cuembed.CachedTable of {self.shape}, {self.cache_rows} rows on {self.device}>"


def like_table(host_table: object, array: Array) -> Array:
    """A NumPy array as it is, or as a tensor if the table is one."""
    torch = sys.modules.get("torch")
    rows = host_table.data if isinstance(host_table, QuantizedTable) else host_table
    return torch.from_numpy(array) if torch and isinstance(rows, torch.Tensor) else array


def behind_cache(table: Any) -> Any:
    """The `host_table` of a cached table, and any other table as it is."""
    return table.host_table if isinstance(table, CachedTable) else table


def _aligned(table: Any) -> Array:
    """A GPU reads only aligned numbers, which those of an old safetensors file may not be.

    A copy must not leave two tables. So a tensor is moved to it, and of NumPy's arrays only one
    that cannot change is copied.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(table, torch.Tensor) and table.data_ptr() % table.element_size():
        table.data = table.data.clone()
    elif isinstance(table, np.ndarray) and not (table.flags.aligned or table.flags.writeable):
        table = table.copy()
        table.flags.writeable = False
    else:
        return table
    warnings.warn(
        "CachedTable: host_table is not aligned to the size of its elements, so its "
        f"{table.nbytes:,} bytes are copied; it no longer shares memory with its source",
        stacklevel=3,
    )
    return table


def _close(bound: _core.Cache, process: int) -> None:
    # A forked copy would write old rows over a shared file.
    if os.getpid() == process:
        bound.close()
