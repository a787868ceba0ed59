"""What the modules, autograd and the optimizers know about a table that is not a plain tensor."""

from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...._arguments import dtype_name
from ..memoryless import Memoryless

aten = torch.ops.aten
_ALIASES = (aten.detach, aten.alias)
_FACTORIES = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


class WrappedWeight(Memoryless):
    """Has the width, the device and the float type of a table's rows, and no memory of its own.

    Attributes:
        table: The table, as the calls of `cuembed` take it.
    """

    table: Any
    # What messages call the table.
    _noun: ClassVar[str]
    # What its keys in a state dict may add to the weight's. With none, it is a matrix there.
    _entries: ClassVar[tuple[str, ...]] = ()
    # Whether lookups take any 64-bit id, and not row numbers.
    _has_raw_ids = False
    # A plain matrix and a description. A table set is kept while they stay the same.
    _inner: Tensor
    _kind: str = ""
    # The format of a quantized table, which has no gradient.
    _format: Any = None

    def __init_subclass__(cls) -> None:
        # torch.distributed.checkpoint follows each part of a state dict's key by `getattr`.
        for name in vars(cls).get("_entries", ()):
            setattr(cls, name, lambda self, key=f".{name}": self._state()[key])

    def _alias(self) -> "WrappedWeight":
        """Another tensor for the same table."""
        raise NotImplementedError

    def _state(self) -> dict[str, Tensor]:
        """The table's entries in a state dict, by what their keys add to the weight's own."""
        raise NotImplementedError

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        """Takes entries like those of `_state`, or raises and changes nothing."""
        raise NotImplementedError

    def _table_version(self) -> int:
        """Changes when the table is written in a way that autograd's own counter misses."""
        return 0

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        """Runs one of PyTorch's operations, other than those that every kind has."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func.overloadpacket in _ALIASES:
            # An alias shares its base's version counter, so both must have one, or neither.
            with torch.inference_mode(args[0].is_inference()):
                return args[0]._alias()
        if func.overloadpacket in _FACTORIES:
            like = args[0]._inner.new_empty(0, dtype=args[0].dtype, device=args[0].device)
            return func(like, *args[1:], **options)
        return cls._run(func, args, options)

    def share_memory_(self) -> Any:
        raise TypeError(
            f"{self._noun} cannot be shared between processes, as each would miss the others' "
            "updates"
        )

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError(
            f"the weight of {self._noun} has no memory of its own; give its .table to the calls of "
            "cuembed, or take the rows from the module's state_dict()"
        )

    def __repr__(self) -> str:
        return f"<weight in {self.table!r}>"


def float_type(dtype: object) -> torch.dtype:
    """PyTorch's name for a type of any framework."""
    return getattr(torch, str(dtype_name(dtype)))


def as_tensor(array: Any) -> Tensor:
    """The same memory, from any framework."""
    if isinstance(array, Tensor):
        return array.detach()
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if dtype_name(array.dtype) == "bfloat16":
        # PyTorch does not know NumPy's bfloat16.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
