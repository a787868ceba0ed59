from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .._types import Array
from .base import TYPE_ALIASES, Adapter, DirectCalls
from .host import FLOAT_TYPES, to_host

_requires_grad = attrgetter("requires_grad")


@cache
def _dtype_for(name: str) -> Any:
    return getattr(torch, TYPE_ALIASES.get(name, name))


DIRECT_DTYPES = {
    name: _dtype_for(name) for name in (*FLOAT_TYPES, *TYPE_ALIASES, "uint8", "int32", "int64")
}


def _stream_for(handle: int, device: int) -> Any:
    if handle in (0, 1):
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


class TorchAdapter(Adapter):
    has_current_stream = True
    reserves_graph_memory = True
    swaps_memory = True

    def namespace(self, like: Array) -> Any:
        return torch

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        # PyTorch is a quarter slower to answer if the shape comes without its keyword.
        return like.new_empty(size=shape, dtype=_dtype_for(dtype))

    def astype(self, array: Array, dtype: str) -> Array:
        return array.to(_dtype_for(dtype))

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        if array.layout != torch.strided:
            raise TypeError(f"got a tensor of layout {array.layout}, expected a dense one")
        array = array.detach()
        if array.is_complex() or array.is_floating_point() == integers:
            expected = "integers" if integers else "floats"
            raise TypeError(f"got entries of type {array.dtype}, expected {expected}")
        if not integers:
            is_known = array.dtype in map(_dtype_for, FLOAT_TYPES)
            return _copy(array, array.dtype if is_known else torch.float32)
        if not on_gpu:
            return to_host(array.resolve_neg().numpy(), integers)
        copy = _copy(array, torch.int64)
        if array.dtype == torch.uint64:
            # A uint64 that wrapped must stay out of range, and not become a padding_idx of -1.
            copy.masked_fill_(copy < 0, torch.iinfo(torch.int64).max)
        return copy

    def contiguous(self, array: Array, dtype: str) -> Array:
        return _copy(array, _dtype_for(dtype))

    def example_on_gpu(self, device: int | None) -> Array | None:
        has_cuda = torch.cuda.is_available()
        return torch.empty(0, device=torch.device("cuda", device)) if has_cuda else None

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def upload(self, like: Array, host: Array) -> Array:
        # CUDA stages pageable memory before it returns, so `host` need not outlive the copy.
        return torch.from_numpy(host).to(like.device, non_blocking=True)

    def prepare(self, array: Array) -> Array:
        if array.requires_grad:
            self.check_untracked([array])
            array = array.detach()
        if array.is_neg():
            raise BufferError("it is a lazily negated view; call resolve_neg() on it")
        return array

    def direct_calls(self, kind: type) -> DirectCalls | None:
        if kind not in (torch.Tensor, torch.nn.Parameter):
            return None
        # The allocators of compiled code, which skip the dispatcher. They are private, so a release
        # without them must cost only their speed.
        try:
            guards = torch._C._dynamo.guards
            on_cpu, on_gpu = guards._empty_strided_cpu, guards._empty_strided_cuda
        except AttributeError:
            return None
        current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
        tests = _requires_grad, torch.Tensor.is_neg, torch.is_grad_enabled
        return DirectCalls(*tests, on_cpu, on_gpu, current_gpu, DIRECT_DTYPES)

    def check_untracked(self, arrays: Sequence[Array]) -> None:
        if torch.is_grad_enabled() and any(map(_requires_grad, arrays)):
            raise ValueError(
                "got a tensor that requires grad, but this call is not recorded by autograd "
                "(that is the job of cuembed.torch); pass tensor.detach(), or call it under "
                "torch.no_grad()"
            )

    def mark_written(self, arrays: Array | Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)

    # Inference mode may write to every tensor, those made in that mode too.
    def fill(self, array: Array, value: float) -> None:
        with torch.inference_mode():
            array.fill_(value)

    def to_numpy(self, array: Array) -> Array:
        return array.numpy(force=True)

    def assign(self, target: Array, source: Array) -> None:
        if not isinstance(source, torch.Tensor):
            source = torch.from_numpy(np.require(source, requirements=["C", "W"]))
        with torch.inference_mode():
            target.copy_(source)

    def current_stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        manager: AbstractContextManager[object] = torch.cuda.stream(_stream_for(stream, device))
        return manager

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _copy(array: Array, dtype: Any) -> Array:
    return array.to(dtype, copy=True, memory_format=torch.contiguous_format)


ADAPTER = TorchAdapter()
