"""Copies blocks of any framework's arrays to and from the host, bit for bit."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import dtype_name
from .._frameworks import FRAMEWORKS
from .._frameworks.base import Adapter
from .._frameworks.generic import GenericAdapter, shared_view
from .._types import Array

BLOCK_BYTES = 8 << 20

Block: TypeAlias = tuple[slice, slice]
Buffer: TypeAlias = NDArray[np.signedinteger[Any]]


def new_buffer() -> Buffer:
    """Memory for any one block."""
    return np.empty(BLOCK_BYTES // 8, np.int64)


class BlockArray(ABC):
    """An array of up to two axes, seen as a matrix of integers, which every framework can copy."""

    def __init__(self, array: Array, owner: Adapter) -> None:
        """`owner` adapts the caller's array, of which `array` may be another framework's view."""
        self.array = array
        self._owner = owner
        self._adapter = FRAMEWORKS.adapter_of(array)
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype = str(dtype_name(array.dtype))
        self.itemsize: int = array.dtype.itemsize
        self.nbytes = math.prod(self.shape) * self.itemsize
        self._integer = f"int{8 * self.itemsize}"

    def top(self, rows: int) -> "BlockArray":
        """The first rows."""
        part = copy.copy(self)
        part.shape = (rows, *self.shape[1:])
        part.nbytes = math.prod(part.shape) * self.itemsize
        return part

    def blocks(self) -> Iterator[Block]:
        """In row-major order. A block is some whole rows, or a piece of one row."""
        if self.nbytes == 0:
            return
        rows, width = (*self.shape, 1, 1)[:2]
        columns_each = min(width, BLOCK_BYTES // self.itemsize)
        rows_each = min(rows, BLOCK_BYTES // self.itemsize // columns_each)
        for row in range(0, rows, rows_each):
            for column in range(0, width, columns_each):
                columns = slice(column, min(column + columns_each, width))
                yield slice(row, min(row + rows_each, rows)), columns

    def buffer_for(self, block: Block, memory: Buffer) -> Buffer:
        """The start of `memory`, in the block's shape."""
        shape = [axis.stop - axis.start for axis in block]
        return memory.view(self._integer)[: math.prod(shape)].reshape(shape)

    def start_of(self, block: Block) -> int:
        """The block's offset in bytes from the start of the stored array."""
        width = (*self.shape, 1, 1)[1]
        return int(block[0].start * width + block[1].start) * self.itemsize

    def sync_caches(self, will_write: bool) -> None:
        """Flushes each cache whose host table overlaps this array; for a write, empties it too."""
        if self.nbytes > 0:
            spans = [step * (extent - 1) for step, extent in self._axes()]
            first = self.address() + sum(span for span in spans if span < 0)
            _core.sync_caches(first, first + sum(map(abs, spans)) + self.itemsize, will_write)

    @abstractmethod
    def read(self, block: Block, buffer: Buffer) -> None: ...

    @abstractmethod
    def write(self, block: Block, buffer: Buffer) -> None: ...

    @abstractmethod
    def address(self) -> int: ...

    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return tuple(self.array.strides)

    def identity(self) -> Hashable:
        """Equal for two views of the same elements, such as a parameter and its `detach()`."""
        steps = (step for step, extent in self._axes() if extent > 1)
        return self.address(), self.dtype, self.shape, *steps

    def why_read_only(self) -> str | None:
        if not self._owner.is_mutable:
            name = self._owner.name
            other = ", or give a cuembed.jax.TableSet, for a new one" if name == "JAX" else ""
            return (
                f"every {name} array is immutable; load into a NumPy array, and give {name} "
                f"that{other}"
            )
        reach = self.itemsize
        for step, extent in sorted((abs(step), extent) for step, extent in self._axes()):
            if extent > 1 and step < reach and self.nbytes > 0:
                return "its elements share memory, as in a broadcast view"
            reach += step * (extent - 1)
        return None

    def wait(self) -> None:
        """Waits for all work on the array's device."""
        return

    def is_capturing(self) -> bool:
        return self._adapter.is_capturing()

    def _axes(self) -> Iterator[tuple[int, int]]:
        return zip(self.strides(), self.shape, strict=True)

    def _as_matrix(self, array: Array) -> Array:
        return array[(..., *[None] * (2 - len(self.shape)))]


class _NumPyArray(BlockArray):
    def read(self, block: Block, buffer: Buffer) -> None:
        buffer[...] = self._bits()[block]

    def write(self, block: Block, buffer: Buffer) -> None:
        self._bits()[block] = buffer

    def address(self) -> int:
        return int(self.array.ctypes.data)

    def why_read_only(self) -> str | None:
        if self._owner.is_mutable and not self.array.flags.writeable:
            return "its writeable flag is off"
        return super().why_read_only()

    def _bits(self) -> Array:
        return self._as_matrix(np.asarray(self.array).view(self._integer))


class _TorchArray(BlockArray):
    def __init__(self, array: Array, owner: Adapter) -> None:
        self._torch = FRAMEWORKS.adapter_of(array).namespace(array)
        is_dense = array.layout == self._torch.strided and not array.is_nested
        if not is_dense or array.device.type not in ("cpu", "cuda"):
            raise ValueError("expected a dense tensor on the CPU or one CUDA device")
        if array.is_neg():
            raise ValueError("it is a lazily negated view; call resolve_neg() on it")
        super().__init__(array, owner)

    def read(self, block: Block, buffer: Buffer) -> None:
        self._torch.from_numpy(buffer).copy_(self._bits()[block])

    def write(self, block: Block, buffer: Buffer) -> None:
        # Only inference mode may write both to parameters and to tensors that were made in it.
        with self._torch.inference_mode():
            self._bits()[block].copy_(self._torch.from_numpy(buffer))
        self._adapter.mark_written(self.array)

    def address(self) -> int:
        return int(self.array.data_ptr())

    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.itemsize for step in self.array.stride())

    def wait(self) -> None:
        if self.array.is_cuda:
            self._torch.cuda.synchronize(self.array.device)

    def _bits(self) -> Array:
        return self._as_matrix(self.array.detach().view(getattr(self._torch, self._integer)))


class _CuPyArray(BlockArray):
    def read(self, block: Block, buffer: Buffer) -> None:
        with self.array.device:
            self._bits()[block].copy().get(out=buffer)

    def write(self, block: Block, buffer: Buffer) -> None:
        cupy = self._adapter.namespace(self.array)
        with self.array.device:
            staged = cupy.empty(buffer.shape, buffer.dtype)
            staged.set(buffer)
            self._bits()[block] = staged
            cupy.cuda.get_current_stream().synchronize()

    def address(self) -> int:
        return int(self.array.data.ptr)

    def wait(self) -> None:
        self.array.device.synchronize()

    def _bits(self) -> Array:
        return self._as_matrix(self.array.view(self._integer))


class JaxArray(BlockArray):
    def read(self, block: Block, buffer: Buffer) -> None:
        from jax import lax

        # Indexing could return the array itself, which would then keep a copy on the host.
        piece = lax.dynamic_slice(self.array, [axis.start for axis in block], buffer.shape)
        buffer[...] = np.asarray(piece).view(self._integer)

    def write(self, block: Block, buffer: Buffer) -> None:
        raise ValueError(self.why_read_only())

    def address(self) -> int:
        return id(self.array)

    def identity(self) -> Hashable:
        return self.address()

    def sync_caches(self, will_write: bool) -> None:
        """A cache cannot have changed an immutable array."""


_CLASSES: dict[str, type[BlockArray]] = {
    "numpy": _NumPyArray,
    "torch": _TorchArray,
    "cupy": _CuPyArray,
    "jax": JaxArray,
}


def block_array(array: Array) -> BlockArray:
    if isinstance(array, BlockArray):
        return array
    adapter = owner = FRAMEWORKS[type(array)][0]
    if owner is None:
        raise TypeError(f"got a {type(array).__name__}, expected an array with __dlpack__")
    if isinstance(owner, GenericAdapter):
        adapter, array = shared_view(array)
    return _CLASSES[type(adapter).__module__.rpartition(".")[2]](array, owner)
