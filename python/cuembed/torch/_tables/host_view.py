"""The host's copy of a cached table or of its optimizer state, as a tensor that is never stale."""

from typing import Any

import torch
from torch import Tensor

from ..._tables.cached import CachedTable
from .. import _private
from .attached import Attachment

# These expose the memory to writes that PyTorch does not count, so the cache is emptied first.
_ESCAPES = {
    *("__array__", "__dlpack__", "_typed_storage", "data_ptr", "numpy", "storage"),
    "untyped_storage",
}
_MOVES = {"resize_", "resize_as_", "set_", "share_memory_"}


class _Link(Attachment):
    """`dcp.async_save` copies a tensor's attributes, which must not include the cache."""

    def __init__(self, cache: CachedTable) -> None:
        self.cache = cache


class HostView(Tensor):
    """Flushes the cache before each use, and empties it after a write. So do its views.

    It is saved and copied as a plain tensor.
    """

    _link: _Link

    @property
    def _cache(self) -> CachedTable:
        return self._link.cache

    @staticmethod
    def of(tensor: Tensor, cache: CachedTable) -> Tensor:
        # Writes are detected by the version counter, which tensors of inference mode lack.
        with torch.inference_mode(False):
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            own = torch.empty(0, dtype=tensor.dtype, device="cpu")
            view: HostView = _private.make_subclass(
                HostView, own.set_(tensor.untyped_storage(), *layout)
            )
        view._link = _Link(cache)
        return view

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        views = [leaf for leaf in _private.tree_leaves((args, options)) if isinstance(leaf, cls)]
        is_replaced = name == "__set__" and func.__self__.__name__ == "data"
        if (name in _MOVES or is_replaced) and isinstance(args[0], cls):
            raise TypeError("the memory behind a cached table cannot be moved or replaced")
        with _private.as_plain_tensors():
            versions = [view._version for view in views]
            for view in views:
                view._cache._bound.sync_host(name in _ESCAPES)
            result = func(*args, **options)
            for view, version in zip(views, versions, strict=True):
                if view._version != version:
                    view._cache._bound.sync_host(True)
                    view._cache._bound.count_write()
            return _watched(result, views)

    def _plain(self) -> Tensor:
        self._cache._bound.sync_host(False)
        with _private.as_plain_tensors():
            return self.detach()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Sending a tensor to another process moves its storage, so that must not be the table's.
        return alone(self._plain()).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._plain())

    # This protocol would export the memory without a call of `__torch_function__`.
    __dlpack_c_exchange_api__ = None


def _watched(result: Any, views: list[HostView]) -> Any:
    """Makes a `HostView` of any result that shares memory with one of `views`."""
    if type(result) in (list, tuple) and result and isinstance(result[0], Tensor):
        return type(result)(_watched(each, views) for each in result)
    if type(result) is not Tensor or result.layout != torch.strided or result.requires_grad:
        return result
    address = result.untyped_storage().data_ptr()
    shared = (view for view in views if view.untyped_storage().data_ptr() == address)
    return next((HostView.of(result, view._cache) for view in shared), result)


def alone(view: Tensor) -> Tensor:
    """The same memory, in a storage that holds nothing else, so that it is saved by itself."""
    if isinstance(view, HostView):
        return HostView.of(alone(view._plain()), view._cache)
    if not view.is_contiguous() or view.numel() == 0:
        return view.clone()
    start = view.storage_offset() * view.element_size()
    return view.new_empty(0).set_(
        view.untyped_storage()[start : start + view.nbytes], 0, view.shape
    )
