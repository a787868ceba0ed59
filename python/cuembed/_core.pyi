from collections.abc import Callable
from typing import Any, TypeAlias

from ._frameworks import Frameworks

# indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial
_Batch: TypeAlias = tuple[object, object, object, object, object, object, object, object]
# values, and for a sparse gradient its rows, its mark and its table's row count
_StoredGrad: TypeAlias = tuple[object, object, object, int | None]
# packed rows, format, width
_Packed: TypeAlias = tuple[object, object, object]

version: str
cuda_version: int
cuda_architectures: str
how_to_build_cuda: str

class Snapshot:
    @property
    def num_rows(self) -> int: ...

class Tables:
    @property
    def shapes(self) -> list[tuple[int, int]]: ...

class Optimizer: ...

class Cache:
    @property
    def slots(self) -> int: ...
    def close(self) -> None: ...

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
def cache(
    frameworks: Frameworks,
    table: object,
    cache_rows: object,
    example: object,
    stream: int | None,
    /,
) -> Cache: ...
def cached_forward(
    frameworks: Frameworks,
    cache: Cache,
    batch: _Batch,
    out: object,
    out_dtype: str | None,
    sum_dtype: str | None,
    return_transpose: bool,
    stream: int | None,
    /,
) -> Any: ...
def cached_weights_grad(
    frameworks: Frameworks, grad_output: object, cache: Cache, batch: _Batch, stream: int | None, /
) -> Any: ...
def prefetch(
    frameworks: Frameworks, cache: Cache, batch: _Batch, stream: int | None, /
) -> None: ...
def flush(frameworks: Frameworks, cache: Cache, stream: int | None, /) -> None: ...
def invalidate(frameworks: Frameworks, cache: Cache, stream: int | None, /) -> None: ...
def cache_stats(frameworks: Frameworks, cache: Cache, stream: int | None, /) -> tuple[int, ...]: ...
def lone_table(frameworks: Frameworks, operation: str, table: object, /) -> Tables: ...
def table_set(
    frameworks: Frameworks,
    labelled_tables: list[tuple[str, object]],
    features: list[tuple[int, object]],
    are_quantized: bool,
    stream: int | None,
    /,
) -> Tables: ...
def set_forward(
    frameworks: Frameworks,
    tables: Tables,
    batch: _Batch,
    out: object,
    out_dtype: str | None,
    sum_dtype: str | None,
    return_transpose: bool,
    stream: int | None,
    /,
) -> Any: ...
def set_transpose(
    frameworks: Frameworks, tables: Tables, batch: _Batch, stream: int | None, /
) -> Snapshot: ...
def set_backward(
    frameworks: Frameworks,
    tables: Tables,
    grad_output: object,
    t: Snapshot,
    outs: list[Any],
    accumulate: bool,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> list[Any]: ...
def set_backward_compressed(
    frameworks: Frameworks,
    tables: Tables,
    grad_output: object,
    t: Snapshot,
    capacities: list[Any],
    out_dtype: str | None,
    stream: int | None,
    /,
) -> list[tuple[Any, Any, Any, Any]]: ...
def optimizer(
    frameworks: Frameworks,
    tables: Tables,
    rule: str,
    hyperparameters: list[float],
    stochastic_rounding: bool,
    host_states: list[Any],
    initialize: Callable[[Any, Any, Any, Any], None],
    stream: int | None,
    /,
) -> Optimizer: ...
def retune(optimizer: Optimizer, rule: str, hyperparameters: list[float], /) -> None: ...
def write_state(
    frameworks: Frameworks,
    optimizer: Optimizer,
    operation: str,
    write: Callable[[], None],
    must_wait: bool,
    stream: int | None,
    /,
) -> None: ...
def step(
    frameworks: Frameworks,
    optimizer: Optimizer,
    grad_output: object,
    t: Snapshot,
    stream: int | None,
    /,
) -> None: ...
def apply(
    frameworks: Frameworks, optimizer: Optimizer, grads: list[_StoredGrad], stream: int | None, /
) -> None: ...
def group_index_select(
    frameworks: Frameworks, inputs: list[Any], indices: list[Any], stream: int | None, /
) -> list[Any]: ...
def group_index_add(
    frameworks: Frameworks,
    targets: list[Any],
    indices: list[Any],
    values: list[Any],
    onto_zeros: bool,
    stream: int | None,
    /,
) -> None: ...
def dense_to_jagged(
    frameworks: Frameworks,
    dense: object,
    offsets: object,
    total: object,
    bag_ids: object,
    stream: int | None,
    /,
) -> Any: ...
def jagged_to_dense(
    frameworks: Frameworks,
    values: object,
    offsets: object,
    max_length: object,
    pad: object,
    stream: int | None,
    /,
) -> Any: ...
def bag_ids(
    frameworks: Frameworks, offsets: object, total: object, stream: int | None, /
) -> Any: ...
def gemv(
    frameworks: Frameworks,
    matrix: object,
    vector: object,
    out: object,
    out_dtype: str | None,
    stream: int | None,
    /,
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
def tuning_for(capability: int, /) -> dict[str, int]: ...
def use_tuning(knobs: dict[str, int], /) -> None: ...
def describe_gpus() -> list[str]: ...
def xla_set_ffi_version(major: int, minor: int, /) -> None: ...
def xla_calls() -> dict[str, tuple[object, object, Callable[[dict[str, int], int], int]]]: ...
def xla_storage_bytes(problem: dict[str, int], /) -> int: ...
def xla_uses_gpu() -> bool: ...
def xla_synchronize() -> None: ...
def quantized_shape(frameworks: Frameworks, table: _Packed, /) -> tuple[int, int]: ...
def packed_row_bytes(frameworks: Frameworks, width: object, format: object, /) -> int: ...
def quantize(
    frameworks: Frameworks, table: object, format: object, stream: int | None, /
) -> tuple[Any, int]: ...
def dequantize(
    frameworks: Frameworks,
    table: _Packed,
    out: object,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> Any: ...
def quantized_gemv(
    frameworks: Frameworks,
    matrix: _Packed,
    vector: object,
    out: object,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> Any: ...

# Its table is a `_Packed`.
quantized_forward = forward
