"""The base of the tensor subclasses that have a shape and a device, but no memory of their own."""

from typing import Any, NoReturn

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _private


class Memoryless(Tensor):
    """Turns off the protocols through which PyTorch would export the tensor's null pointer."""

    __torch_function__ = _private.no_torch_function
    __dlpack_c_exchange_api__ = None

    @classmethod
    def _of(cls, *layout: Any, **options: Any) -> Any:
        # Copying a storage that has a size but no memory would crash.
        return _private.make_wrapper_subclass(cls, *layout, storage_size=0, **options)

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("it has no memory of its own")


def has_no_memory(table: Tensor) -> bool:
    """Also holds for torch.export's stand-in for a cached table, which has lost its class."""
    return not is_dynamo_compiling() and table.untyped_storage().nbytes() == 0 < table.shape[0]
