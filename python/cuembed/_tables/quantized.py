import re
from typing import Any, Literal, SupportsIndex, TypeAlias

from .. import _core
from .._arguments import dtype_name, stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Array, DType, Stream, SupportsDLPack
from .base import WrappedTable
from .devices import framework_for, in_framework_of
from .id_listing import held, listing_of, map_of_ids, pieces

Quantization: TypeAlias = Literal["int8", "int4", "fp8_e4m3", "fp8_e5m2"]


class QuantizedTable(WrappedTable):
    """A table of 8 or 4 bits a number, for `forward`, `TableSet`, `gemv`, `save` and `load`.

    It has no gradient. `quantize` makes one from a float table; this constructor takes rows that
    are already packed, such as those of PyTorch's `embedding_bag_byte_prepack` (`"int8"`) and
    `embedding_bag_4bit_prepack` (`"int4"`).

    Args:
        packed_rows: `[num_rows, row_bytes(width, format)]` of uint8. It is never copied, so each
            row must be contiguous.
        format: `"int8"`, `"int4"`, `"fp8_e4m3"` or `"fp8_e5m2"`.
        width: Needed only for `"int4"` rows of an odd width, whose last byte is half used.
        ids: The raw id of each row, ascending as int64. The table is then looked up by those, and
            any other id is absent. `quantize` makes such a table from a `DynamicTable`.
    """

    # The name in stored pickles, which `torch.load` compares with that of an allowed class.
    __module__ = "cuembed._quantized"
    __slots__ = ("_described", "_ids", "_is_in_weight", "_shape")

    def __init__(
        self,
        packed_rows: SupportsDLPack,
        format: Quantization,
        *,
        width: SupportsIndex | None = None,
        ids: SupportsDLPack | None = None,
    ) -> None:
        self._shape = _core.quantized_shape(FRAMEWORKS, (packed_rows, format, width))
        self._described: tuple[Any, ...] = packed_rows, format, self._shape[1]
        self._ids: Array | None = None
        # A PyTorch weight holds the rows and the ids itself, so it cannot follow `_move_to`.
        self._is_in_weight = False
        if ids is not None:
            self._ids, id_map = map_of_ids(ids, packed_rows, self._shape[0])
            self._described += (id_map,)

    @property
    def ids(self) -> Array | None:
        """The raw id of each row, or None if the table is looked up by row number."""
        return self._ids

    @property
    def data(self) -> Array:
        """The packed rows: for each, its codes and then its scale and bias."""
        return self._described[0]

    @property
    def format(self) -> Quantization:
        format: Quantization = self._described[1]
        return format

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the width of the table that it stands for."""
        return self._shape

    @property
    def nbytes(self) -> int:
        return self._shape[0] * self.row_bytes(self._shape[1], self.format)

    @staticmethod
    def row_bytes(width: SupportsIndex, format: Quantization) -> int:
        """The bytes of one packed row."""
        return _core.packed_row_bytes(FRAMEWORKS, width, format)

    def dequantize(
        self,
        *,
        out: SupportsDLPack | None = None,
        out_dtype: DType | None = None,
        stream: Stream | None = None,
    ) -> Array:
        """The numbers that the table stands for, by default as float32."""
        return _core.dequantize(
            FRAMEWORKS, self._described, out, dtype_name(out_dtype), stream_handle(stream)
        )

    def _viewed_as(self, packed_rows: Array, ids: Array | None) -> "QuantizedTable":
        """The same table through another framework's views. It shares the map of ids."""
        other = QuantizedTable(packed_rows, self.format, width=self._shape[1])
        other._ids, other._described = ids, other._described + self._described[3:]
        return other

    def _check_not_in_graph(self) -> None:
        """Call this before the table's ids are replaced, which takes other memory."""
        if self._described[3].is_held_by_graph():
            raise ValueError(
                "a CUDA graph reads this quantized table, and would go on serving its old ids; "
                "delete the graph, load the table, and capture it again"
            )

    def _move_to(self, other: "QuantizedTable") -> None:
        """Takes the ids and the rows of `other`. A table set that has the old ones raises."""
        self._described[3].abandon()
        self._described, self._ids, self._shape = other._described, other._ids, other._shape

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        ids = {} if self._ids is None else {"_ids": self._ids}
        return None, {"_described": self._described[:3], "_shape": self._shape, **ids}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        rows, format, width = state[1]["_described"]
        QuantizedTable.__init__(self, rows, format, width=width, ids=state[1].get("_ids"))

    def __repr__(self) -> str:
        return f"<cuembed.QuantizedTable of {self._shape[0]} x {self._shape[1]} {self.format}>"


# Pickles know the slot as `_described`. A second name for it costs a lookup less than a property.
QuantizedTable._bound = vars(QuantizedTable)["_described"]


def has_raw_ids(table: object) -> bool:
    """Whether it is a `DynamicTable`, or was quantized from one."""
    if isinstance(table, QuantizedTable):
        return table.ids is not None
    return isinstance(getattr(table, "_bound", None), _core.Dynamic)


def quantize(
    table: SupportsDLPack | WrappedTable, format: Quantization, *, stream: Stream | None = None
) -> QuantizedTable:
    """Packs a table, row by row. On a GPU it waits for the result.

    The integer formats space their levels evenly from a row's least number to its largest. The fp8
    formats scale its largest size to their own. Each number becomes the nearest level.

    Args:
        table: `[num_rows, width]` of float32, float16, bfloat16 or float64. Or a `DynamicTable`,
            whose ids the result keeps.
        format: `"int8"`, `"int4"`, `"fp8_e4m3"` or `"fp8_e5m2"`.
        stream: The CUDA stream to work on; by default the framework's current one.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        ValueError: A row, whose number is given, holds NaN or infinity, or is too large for its
            scale and bias.
    """
    if isinstance(bound := getattr(table, "_bound", None), _core.Dynamic):
        with held([bound]):
            return _quantize_dynamic(bound, format, stream_handle(stream))
    packed_rows, width = _core.quantize(FRAMEWORKS, table, format, stream_handle(stream))
    return QuantizedTable(packed_rows, format, width=width)


def _quantize_dynamic(
    bound: _core.Dynamic, format: Quantization, stream: int | None
) -> QuantizedTable:
    """The rows lie in another order than the ids, so they are gathered and packed in pieces."""
    like = framework_for(bound.dtype)
    ids, row_numbers = (in_framework_of(like, own) for own in listing_of(bound, stream)[:2])
    adapter, width = FRAMEWORKS.adapter_of(ids), bound.width
    packed = adapter.empty(ids, (len(ids), QuantizedTable.row_bytes(width, format)), "uint8")
    for piece in pieces(len(ids), width):
        rows = _core.copy_dynamic(FRAMEWORKS, bound, "rows", row_numbers[piece], None)
        try:
            packed[piece] = _core.quantize(FRAMEWORKS, rows, format, stream)[0]
        except ValueError as error:
            if (row := re.search(r"row (\d+)", str(error))) is None:
                raise
            named = f"the row of id {int(ids[piece][int(row[1])])}"
            raise ValueError(str(error).replace(row[0], named)) from None
    return QuantizedTable(packed, format, width=width, ids=ids + 0)
