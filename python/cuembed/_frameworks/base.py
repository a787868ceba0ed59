"""What the bindings and `SparseGrad` ask of an array library."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._types import Array
from .host import to_host

# Types are asked for by name. These two stand for the widest that a framework has.
TYPE_ALIASES = {"index": "int64", "widest": "float64"}


class Adapter(ABC):
    """`like` is always an array of this framework on the call's device, which is made current."""

    has_current_stream = False
    reserves_graph_memory = False
    is_mutable = True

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

    def mark_written(self, array: Array) -> None:
        return

    def current_stream(self, device: int) -> int:
        return 0

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        """Makes a stream current, so that new arrays belong to it."""
        return nullcontext()

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured into a graph."""
        return False
