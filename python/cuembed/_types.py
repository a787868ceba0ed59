"""The names that the public signatures are written in."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, TypedDict, TypeVar


class SupportsDLPack(Protocol):
    """An array of NumPy, PyTorch, CuPy, JAX or any other DLPack producer."""

    def __dlpack__(self, /, *args: Any, **kwargs: Any) -> Any: ...


Array: TypeAlias = Any
"""A result, whose class is that of the caller's framework."""

ArrayLike: TypeAlias = SupportsDLPack | Sequence[Any] | float
Mode: TypeAlias = Literal["sum", "mean", "max", "concat"]

_Entry = TypeVar("_Entry")
PerTable: TypeAlias = Sequence[_Entry] | Mapping[str, _Entry]
"""An entry for each table, in order or by name."""

DType: TypeAlias = object
"""A float type of any framework, or its name."""

Stream: TypeAlias = object
"""A PyTorch or CuPy stream, anything with `__cuda_stream__`, or a `cudaStream_t` as an integer."""


class ForwardOptions(TypedDict, total=False):
    weights: ArrayLike | None
    padding_idx: SupportsIndex | None
    bag_ids: ArrayLike | None
    batch_size: SupportsIndex | None
    partial: bool
    nan_if_bad: bool | None
    out: SupportsDLPack | None
    out_dtype: DType | None
    sum_dtype: DType | None
    stream: Stream | None
