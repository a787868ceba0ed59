from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias, overload

from . import _core
from ._arguments import dtype_name, name_difference, stream_handle, wants_nan
from ._frameworks import FRAMEWORKS
from ._ops.backward import backward_each, refuse_dynamic
from ._ops.transpose import Transposed
from ._tables.base import bound_or_itself
from ._tables.cached import CachedTable
from ._tables.dynamic import DynamicTable
from ._tables.quantized import QuantizedTable
from ._tables.set_arguments import read_set
from ._types import Array, ArrayLike, DType, ForwardOptions, Mode, PerTable, Stream, SupportsDLPack

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TableSet:
    """Many tables, of any rows and widths, in a number of launches that does not grow with them.

    A feature is one input of a model, and looks up one table. A batch has a bag for each feature
    and sample, feature-major, as in TorchRec's `KeyedJaggedTensor`: bag `f * batch + b` is feature
    `f` of sample `b`. The bags come in one of three layouts:

    - fixed: `indices` of shape `[features, batch, hotness]` or `[features * batch, hotness]`;
    - CSR: `indices` `[nnz]` and `offsets` `[features * batch + 1]`;
    - COO: `indices` `[nnz]`, `bag_ids` `[nnz]` below `features * batch`, and `batch_size=batch`.

    The set keeps its tables alive, never copies them, and sees what is written to them. A PyTorch
    tensor that has since been given other memory is an error at the next call. On a GPU the
    constructor waits once.

    Args:
        tables: A list, or a `{name: table}` dict, of tables on one device. They may differ in
            type and kind. The set's type, which is the default of its output, is the tables' own
            if they agree, and otherwise float32, or float64 if a table is. With a `QuantizedTable`,
            which counts as float32, the set has only `forward`. With a `CachedTable` or a
            `DynamicTable`, results come in the indices' framework.
        mode: One for all features, or one for each. `"concat"` is for all or none, and needs tables
            of one width.
        features: The table of each feature, by its index or its name. By default one for each.
        padding_idx: Each table's own index that is absent from its bags: a list with an integer or
            None for every table, or a dict by name. The calls then take no `padding_idx`.
        stream: The CUDA stream to work on; by default the framework's current one.
    """

    __slots__ = ("_bound", "_has_names", "_has_padding", "_tables")

    def __init__(
        self,
        tables: PerTable[_Table],
        *,
        mode: Mode | Sequence[Mode],
        features: Iterable[SupportsIndex | str] | None = None,
        padding_idx: PerTable[SupportsIndex | None] | None = None,
        stream: Stream | None = None,
    ) -> None:
        self._tables, inputs, padding = read_set(tables, mode, features, padding_idx)
        self._has_names = isinstance(tables, Mapping)
        labelled = [
            (f"table {name!r}" if self._has_names else f"table {name}", bound_or_itself(table))
            for name, table in self._tables.items()
        ]
        self._has_padding = any(index is not None for index in padding)
        self._bound = _core.table_set(FRAMEWORKS, labelled, inputs, padding, stream_handle(stream))
        for name, table in self._tables.items():
            if isinstance(table, DynamicTable):
                table._name_if_unnamed(name)

    @property
    def tables(self) -> dict[str, Array]:
        """The tables by name, in order. Those of a list are named `"0"`, `"1"`, ..."""
        return dict(self._tables)

    @overload
    def forward(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        return_transpose: Literal[True],
        **options: Unpack[ForwardOptions],
    ) -> tuple[Array, Transposed]: ...

    @overload
    def forward(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        return_transpose: bool = False,
        **options: Unpack[ForwardOptions],
    ) -> Array: ...

    def forward(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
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
        """Looks up and pools every feature's bags.

        The keywords and the errors are those of `cuembed.forward`, and a bad index is reported with
        its feature. A set with a feature of mode `"max"` takes no weights.

        Returns:
            `[batch, sum of the features' widths]`, with the features side by side, or
            `[nnz, width]` for `"concat"`. With `return_transpose`, that and the transpose.
        """
        nan = wants_nan(nan_if_bad)
        result = _core.forward(
            FRAMEWORKS,
            self._bound,
            (indices, offsets, None, weights, padding_idx, bag_ids, batch_size, partial, nan),
            out,
            dtype_name(out_dtype),
            dtype_name(sum_dtype),
            bool(return_transpose),
            stream_handle(stream),
        )
        return (result[0], Transposed(result[1])) if return_transpose else result

    def transpose(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        padding_idx: SupportsIndex | None = None,
        bag_ids: ArrayLike | None = None,
        batch_size: SupportsIndex | None = None,
        partial: bool = False,
        stream: Stream | None = None,
    ) -> Transposed:
        """Sorts a batch by table and row, for `backward` or an optimizer's `step`.

        The tables must have fewer than 2**32 - 1 rows in all. With a feature of mode `"max"`, use
        `forward(..., return_transpose=True)`. Only that admits ids to a `DynamicTable`.
        """
        if self._has_padding and padding_idx is not None:
            raise ValueError(
                "transpose: the set's tables have their own padding_idx, so the call takes none"
            )
        batch = (indices, offsets, None, weights, padding_idx, bag_ids, batch_size, partial, False)
        return Transposed(_core.transpose(FRAMEWORKS, self._bound, batch, stream_handle(stream)))

    def backward(
        self,
        grad_output: ArrayLike,
        t: Transposed,
        *,
        compressed: bool = False,
        capacity: SupportsIndex | PerTable[SupportsIndex] | None = None,
        out: PerTable[SupportsDLPack] | None = None,
        accumulate: bool = False,
        out_dtype: DType | None = None,
        stream: Stream | None = None,
    ) -> Any:
        """The gradient of each table, summed over the features that share it.

        The keywords and the errors are those of `cuembed.backward`. `out` has an array for each
        table, of any float type, as a list in order or a dict by name. So may `capacity`; one
        number stands for each table. Compressed gradients without one wait once for all counts.

        Returns:
            An array or a `SparseGrad` for each table: a dict if the set was made from one, and
            otherwise a list.
        """
        refuse_dynamic(t)
        count = len(self._tables)
        is_each = isinstance(capacity, Mapping | Sequence)
        sizes = tuple(self._each("backward: capacity", capacity) if is_each else [capacity] * count)
        outs = (None,) * count if out is None else tuple(self._each("backward: out", out))
        grads = backward_each(
            self._bound, grad_output, t, compressed, sizes, outs, accumulate, out_dtype, stream
        )
        return dict(zip(self._tables, grads, strict=True)) if self._has_names else list(grads)

    def __repr__(self) -> str:
        return f"<cuembed.TableSet of {len(self._tables)} tables>"

    def _each(self, subject: str, given: object) -> list[Any]:
        """An argument with an entry for each table, in their order."""
        if isinstance(given, Mapping):
            if given.keys() != self._tables.keys():
                raise ValueError(
                    f"{subject} has other names: {name_difference(given, self._tables)}"
                )
            given = [given[name] for name in self._tables]
        if not isinstance(given, Sequence) or isinstance(given, str):
            raise TypeError(
                f"{subject} has type {type(given).__name__}, expected a list or a dict with an "
                "entry for each table"
            )
        if len(given) != len(self._tables):
            raise ValueError(
                f"{subject} has {len(given)} entries, expected one for each of the "
                f"{len(self._tables)} tables"
            )
        if any(entry is None for entry in given):
            raise TypeError(f"{subject} holds None, expected an entry for each table")
        return list(given)


_Table: TypeAlias = SupportsDLPack | CachedTable | DynamicTable | QuantizedTable
Tables: TypeAlias = _Table | PerTable[_Table] | TableSet
