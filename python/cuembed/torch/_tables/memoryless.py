"""The base of the tensors that stand for memory which lies elsewhere."""

from typing import Any, NoReturn

from torch import Tensor

from .. import _private


class Memoryless(Tensor):
    """Closes the ways by which PyTorch would hand out a null pointer as the tensor's memory."""

    __torch_function__ = _private.no_torch_function
    __dlpack_c_exchange_api__ = None

    @classmethod
    def _of(cls, *layout: Any, **options: Any) -> Any:
        # A storage that claimed a size would crash whatever copies it.
        return _private.make_wrapper_subclass(cls, *layout, storage_size=0, **options)

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("it has no memory of its own")
