from collections.abc import Callable
from typing import Any, TypeAlias

from ._frameworks import Frameworks

# indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial
_Batch: TypeAlias = tuple[object, object, object, object, object, object, object, object]

version: str
cuda_version: int
cuda_architectures: str
how_to_build_cuda: str

class Snapshot:
    @property
    def num_rows(self) -> int: ...

def forward(
    frameworks: Frameworks,
    table: object,
    batch: _Batch,
    out: object,
    out_dtype: str | None,
    sum_dtype: str | None,
    return_transpose: bool,
    stream: int | None,
    /,
) -> Any: ...
def transpose(
    frameworks: Frameworks, batch: _Batch, num_rows: object, stream: int | None, /
) -> Snapshot: ...
def to_coo(frameworks: Frameworks, t: Snapshot, stream: int | None, /) -> tuple[Any, Any, Any]: ...
def backward(
    frameworks: Frameworks,
    grad_output: object,
    t: Snapshot,
    out: object,
    accumulate: bool,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> Any: ...
def backward_compressed(
    frameworks: Frameworks,
    grad_output: object,
    t: Snapshot,
    capacity: object,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> tuple[Any, Any, Any, Any]: ...
def weights_grad(
    frameworks: Frameworks, grad_output: object, table: object, batch: _Batch, stream: int | None, /
) -> Any: ...
def beside(
    frameworks: Frameworks,
    operation: str,
    array: object,
    action: Callable[[], Any],
    stream: int | None,
    /,
) -> Any: ...
def synchronize(stream: int, /) -> None: ...
def synchronize_all() -> None: ...
def devices_in_use() -> list[int]: ...
def is_capturing(stream: int, /) -> bool: ...
def set_num_threads(threads: int, /) -> None: ...
def get_num_threads() -> int: ...
def describe_gpus() -> list[str]: ...
