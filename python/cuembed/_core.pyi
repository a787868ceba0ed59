from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

# for each type of array, its adapter and its DLPack exchange capsule
_Frameworks: TypeAlias = Mapping[type, tuple[object, object]]
# indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial, nan_if_bad and,
# optionally, the number of indices of each feature
_Batch: TypeAlias = tuple[object, ...]
# values, and for a sparse gradient its rows, its mark and its table's row count
_StoredGrad: TypeAlias = tuple[object, object, object, int | None]
# packed rows, format, width
_Packed: TypeAlias = tuple[object, object, object]

version: str
cuda_version: int
cuda_architectures: str
how_to_build_cuda: str

class TableFull(RuntimeError): ...

class Dynamic:
    version: int
    turnover: int
    example: Any
    capacity: int
    width: int
    dtype: str
    admission_counters: int
    initial_key: int
    listing: tuple[Any, Any, Any] | None
    def frozen(self) -> Dynamic: ...
    def abandon(self) -> None: ...
    def is_held_by_graph(self) -> bool: ...

class HeldTables:
    def __init__(self, *tables: Dynamic) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

class Transposed:
    is_dynamic: bool
    @property
    def num_rows(self) -> int: ...

class Tables:
    @property
    def shapes(self) -> list[tuple[int, int]]: ...
    def trust(self) -> None: ...

class Optimizer: ...

class Cache:
    @property
    def slots(self) -> int: ...
    @property
    def version(self) -> int: ...
    def count_write(self) -> None: ...
    def sync_host(self, empties: bool, /) -> None: ...
    def close(self) -> None: ...

def forward(
    frameworks: _Frameworks,
    table_or_set: object,
    batch: _Batch,
    out: object,
    out_dtype: str | None,
    sum_dtype: str | None,
    return_transpose: bool,
    stream: int | None,
    /,
) -> Any: ...
def transpose(
    frameworks: _Frameworks, set_or_num_rows: object, batch: _Batch, stream: int | None, /
) -> Transposed: ...
def to_coo(
    frameworks: _Frameworks, t: Transposed, stream: int | None, /
) -> tuple[Any, Any, Any]: ...
def backward(
    frameworks: _Frameworks,
    table_set: Tables | None,
    grad_output: object,
    t: Transposed,
    outs: tuple[Any, ...],
    accumulate: bool,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> tuple[Any, ...]: ...
def backward_compressed(
    frameworks: _Frameworks,
    table_set: Tables | None,
    grad_output: object,
    t: Transposed,
    capacities: tuple[Any, ...],
    out_dtype: str | None,
    stream: int | None,
    /,
) -> tuple[tuple[Any, Any, Any, Any, int], ...]: ...
def squared_norms(
    frameworks: _Frameworks, table_set: Tables, grad_output: object, t: Transposed, /
) -> Any: ...
def scaled(frameworks: _Frameworks, t: Transposed, factor: object, /) -> Transposed: ...
def merged(
    frameworks: _Frameworks, table_set: Tables | None, each: list[Transposed], dtype: str, /
) -> Transposed: ...
def most_rows(frameworks: _Frameworks, t: Transposed, /) -> int | None: ...
def weights_grad(
    frameworks: _Frameworks,
    grad_output: object,
    table: object,
    batch: _Batch,
    stream: int | None,
    /,
) -> Any: ...
def cache(
    frameworks: _Frameworks,
    table: object,
    cache_rows: object,
    example: object,
    stream: int | None,
    /,
) -> Cache: ...
def prefetch(
    frameworks: _Frameworks, cache: Cache, batch: _Batch, stream: int | None, /
) -> None: ...
def flush(frameworks: _Frameworks, cache: Cache, stream: int | None, /) -> None: ...
def invalidate(frameworks: _Frameworks, cache: Cache, stream: int | None, /) -> None: ...
def cache_stats(
    frameworks: _Frameworks, cache: Cache, stream: int | None, /
) -> tuple[int, ...]: ...
def sync_caches(first: int, end: int, will_write: bool, /) -> None: ...
def lone_table(frameworks: _Frameworks, operation: str, table: object, /) -> Tables: ...
def table_set(
    frameworks: _Frameworks,
    labelled_tables: list[tuple[str, object]],
    features: Sequence[tuple[int, object]],
    padding: Sequence[int | None],
    stream: int | None,
    /,
) -> Tables: ...
def reordered_set(
    frameworks: _Frameworks, table_set: Tables, order: Sequence[int], /
) -> Tables: ...
def hyperparameters(rule: str, /) -> list[tuple[str, float, float]]: ...
def state_arrays(
    rule: str, hyperparameters: Sequence[float], /
) -> list[tuple[str, bool, float]]: ...
def state_layout(
    rule: str, hyperparameters: Sequence[float], tables: Tables | tuple[int, int], /
) -> tuple[int, list[list[int]]]: ...
def optimizer(
    frameworks: _Frameworks,
    tables: Tables,
    rule: str,
    hyperparameters: Sequence[float],
    stochastic_rounding: bool,
    counts_each: bool,
    host_states: list[Any],
    initialize: Callable[[Any, Any, Any, Any], None],
    stream: int | None,
    /,
) -> Optimizer: ...
def select_tables(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    table_set: Tables | None,
    members: Sequence[int],
    /,
) -> Tables: ...
def retune(optimizer: Optimizer, rule: str, hyperparameters: Sequence[float], /) -> None: ...
def write_state(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    operation: str,
    write: Callable[[], None],
    must_wait: bool,
    stream: int | None,
    /,
) -> None: ...
def step(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    selection: Tables | None,
    grad_output: object,
    t: Transposed,
    stream: int | None,
    /,
) -> None: ...
def scattered_step(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    selection: Tables,
    pieces: tuple[object, ...],
    t: Transposed,
    /,
) -> bool: ...
def apply(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    selection: Tables | None,
    grads: list[_StoredGrad],
    stream: int | None,
    /,
) -> None: ...
def group_index_select(
    frameworks: _Frameworks,
    inputs: list[Any],
    indices: list[Any],
    nan_if_bad: bool,
    stream: int | None,
    /,
) -> list[Any]: ...
def group_index_add(
    frameworks: _Frameworks,
    targets: list[Any],
    indices: list[Any],
    values: list[Any],
    onto_zeros: bool,
    stream: int | None,
    /,
) -> None: ...
def dense_to_jagged(
    frameworks: _Frameworks,
    dense: object,
    offsets: object,
    total: object,
    bag_ids: object,
    keeps_last: bool,
    pads_left: bool,
    stream: int | None,
    /,
) -> Any: ...
def jagged_to_dense(
    frameworks: _Frameworks,
    values: object,
    offsets: object,
    max_length: object,
    pad: object,
    keeps_last: bool,
    pads_left: bool,
    stream: int | None,
    /,
) -> Any: ...
def bag_ids(
    frameworks: _Frameworks, offsets: object, total: object, stream: int | None, /
) -> Any: ...
def gemv(
    frameworks: _Frameworks,
    matrix: object,
    vector: object,
    out: object,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> Any: ...
def top_k(
    frameworks: _Frameworks,
    table: object,
    queries: object,
    k: object,
    is_cosine: bool,
    filters: tuple[object, object, object, object, object],
    return_count: bool,
    stream: int | None,
    /,
) -> tuple[Any, ...]: ...
def run_on_device_of(
    frameworks: _Frameworks,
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
def capture_id(stream: int, /) -> int: ...
def fail_at_exit() -> None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
def set_num_threads(threads: int, /) -> None: ...
def get_num_threads() -> int: ...
def tuning_for(capability: int, /) -> dict[str, int]: ...
def use_tuning(knobs: dict[str, int], /) -> None: ...
def describe_gpus() -> list[str]: ...
def ptx_notice_for(device: int, /) -> str: ...
def wait_for_device(device: int, /) -> None: ...
def xla_set_ffi_version(major: int, minor: int, /) -> None: ...
def xla_calls() -> dict[str, tuple[object, object, Callable[[dict[str, Any], int], int]]]: ...
def xla_storage_bytes(problem: dict[str, Any], /) -> int: ...
def xla_uses_gpu() -> bool: ...
def xla_synchronize() -> None: ...
def fill(
    frameworks: _Frameworks,
    table: object,
    distribution: tuple[int, float, float],
    seed: int,
    name: bytes,
    first_row: int,
    row_step: int,
    stream: int | None,
    /,
) -> None: ...
def quantized_shape(frameworks: _Frameworks, table: _Packed, /) -> tuple[int, int]: ...
def packed_row_bytes(frameworks: _Frameworks, width: object, format: object, /) -> int: ...
def quantize(
    frameworks: _Frameworks, table: object, format: object, stream: int | None, /
) -> tuple[Any, int]: ...
def dequantize(
    frameworks: _Frameworks,
    table: _Packed,
    out: object,
    out_dtype: str | None,
    stream: int | None,
    /,
) -> Any: ...
def attributes_are(
    objects: tuple[Any, ...], descriptor: object, values: tuple[Any, ...], /
) -> bool: ...
def set_attributes(
    objects: tuple[Any, ...], descriptor: object, values: tuple[Any, ...], /
) -> None: ...
def contents_of(containers: tuple[Any, ...], /) -> bytes: ...
def are_empty(dicts: tuple[Any, ...], /) -> bool: ...
def is_usual_table(frameworks: _Frameworks, array: Any, /) -> bool: ...
def layouts_of(frameworks: _Frameworks, arrays: tuple[Any, ...], /) -> bytes | None: ...
def references_are(objects: tuple[Any, ...], each: int, /) -> bool: ...
def hiding_attribute(real: object, kind: type, /) -> Any: ...
def dynamic_table(
    frameworks: _Frameworks,
    example: object,
    width: int,
    dtype: str | None,
    distribution: tuple[int, float, float],
    admit_after: int,
    admission_counters: object,
    max_rows: int | None,
    is_lfu: bool,
    /,
) -> Dynamic: ...
def initial_key(seed: int, name: bytes, /) -> int: ...
def set_initial_key(frameworks: _Frameworks, table: Dynamic, key: int, /) -> None: ...
def reserve(frameworks: _Frameworks, table: Dynamic, rows: int, stream: int | None, /) -> None: ...
def rows_of_ids(
    frameworks: _Frameworks, table: Dynamic, ids: object, stream: int | None, /
) -> Any: ...
def assign(
    frameworks: _Frameworks, table: Dynamic, ids: object, rows: object, stream: int | None, /
) -> None: ...
def remove(frameworks: _Frameworks, table: Dynamic, ids: object, stream: int | None, /) -> None: ...
def unpin(
    frameworks: _Frameworks, tables: Dynamic | Tables, stream: int | None = None, /
) -> None: ...
def dynamic_stats(
    frameworks: _Frameworks, table: Dynamic, stream: int | None, /
) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
def list_ids(
    frameworks: _Frameworks, table: Dynamic, stream: int | None, /
) -> tuple[bytearray, ...]: ...
def restore(
    frameworks: _Frameworks,
    table: Dynamic,
    ids: object,
    row_numbers: object,
    free_rows: object,
    history: tuple[int, ...],
    /,
) -> None: ...
def copy_dynamic(
    frameworks: _Frameworks, table: Dynamic, array: str, row_numbers: object, values: object, /
) -> Any: ...
def copy_state(
    frameworks: _Frameworks,
    optimizer: Optimizer,
    table: int,
    array: int,
    row_numbers: object,
    values: object,
    /,
) -> Any: ...
