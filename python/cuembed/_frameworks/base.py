"""What the bindings, `SparseGrad` and the optimizers ask of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from .host import to_host

# Types are asked for by name. These two stand for the widest that a framework has.
TYPE_ALIASES = {"index": "int64", "widest": "float64"}


StridedEmpty = Callable[[tuple[int, ...], tuple[int, ...], Any], Array]


class DirectCalls(NamedTuple):
    """Built-in functions that the bindings call in place of `prepare` and `empty`.

    They save a small lookup a fifth of its time.
    """

    # `prepare` leaves an array as it is unless one of these holds. No integers are tracked.
    is_tracked: Callable[[Array], bool]
    is_lazy: Callable[[Array], bool]
    # Whether `prepare` would now refuse a tracked array.
    is_tracking: Callable[[], bool]
    # These take the shape, the strides and one of `dtypes`, and allocate on the current device.
    empty_on_cpu: StridedEmpty
    empty_on_gpu: StridedEmpty
    current_gpu: Callable[[], int]
    # The framework's types by name. Any other type is left to `empty`.
    dtypes: dict[str, Any]


class Adapter(ABC):
    """One array library. bindings/runtime/framework.hpp reads its flags, and describes them.

    `like` is always an array of this framework on the call's device, which is made current.
    """

    has_current_stream = False
    reserves_graph_memory = False
    # If this is false, a caller's arrays are never written, whatever their capsules say, though
    # those from `empty` are. The error for such an `out` calls the framework by its `name`.
    is_mutable = True
    name = ""
    swaps_memory = False

    @abstractmethod
    def namespace(self, like: Array) -> Any:
        """The module with this framework's `sum`, `sqrt` and `where`."""

    @abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        """A new, contiguous array that nothing else refers to."""

    @abstractmethod
    def astype(self, array: Array, dtype: str) -> Array: ...

    @abstractmethod
    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        """A contiguous copy on the same device, of any framework, that the kernels can read."""

    def contiguous(self, array: Array, dtype: str) -> Array:
        """A contiguous, aligned copy in that type, on the same device."""
        return array.astype(dtype, order="C")

    def example_on_gpu(self, device: int | None) -> Array | None:
        """An array on that GPU or the current one, if this framework can write there."""
        return None

    def release_cached_memory(self) -> None:
        """Gives the GPU back the memory that the framework keeps for later arrays."""
        return

    def upload(self, like: Array, host: Array) -> Array:
        """Copies a NumPy array to the GPU."""
        return self.namespace(like).asarray(host)

    def from_list(self, like: Array, items: object, integers: bool, on_gpu: bool) -> Array:
        host = to_host(items, integers)
        return self.upload(like, host) if on_gpu else host

    def concatenate(self, first: Array, second: Array) -> Array:
        return self.namespace(first).concatenate([first, second])

    def prepare(self, array: Array) -> Array:
        """What to export for `array`. A tuple holds the bits of a bfloat16 array."""
        return array

    def direct_calls(self, kind: type) -> DirectCalls | None:
        """None unless arrays of this type keep their own memory alive and override nothing."""
        return None

    def check_untracked(self, arrays: Sequence[Array]) -> None:
        """Refuses arrays whose use autograd would expect to see."""
        return

    def mark_written(self, arrays: Array | Sequence[Array]) -> None:
        return

    def fill(self, array: Array, value: float) -> None:
        """Sets every element, in stream order and without a wait."""
        array[...] = value

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def assign(self, target: Array, source: Array) -> None:
        """`source` is of this framework or of NumPy, with the shape and type of `target`."""
        target[...] = self.upload(target, source) if isinstance(source, np.ndarray) else source

    def current_stream(self, device: int) -> int:
        return 0

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        """Makes a stream current, so that new arrays belong to it."""
        return nullcontext()

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured into a graph."""
        return False
