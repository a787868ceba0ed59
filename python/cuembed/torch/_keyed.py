"""What goes into a collection and what comes out of a pooled one, shaped as in TorchRec."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrow import read_columns
from ._lookup.features import offsets_of
from ._lookup.named_bags import join_bags
from ._private import GetAttrKey, is_fake, register_pytree_node

_Device: TypeAlias = torch.device | str | int


class KeyedBags:
    """A batch of bags for each named feature, for programs without TorchRec's `KeyedJaggedTensor`.

    Args:
        keys: The features' names.
        values: All indices, one feature after another.
        offsets: `len(keys) * batch + 1` of them. Bag `f * batch + b` is feature `f` of sample `b`.
        weights: One factor for each index.
        lengths: The size of each bag, in place of `offsets`.
    """

    # For offsets on a GPU: their address and version, and the number of indices of each key.
    _counted: tuple[object, list[int]] | None = None

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> None:
        if (offsets is None) == (lengths is None):
            raise TypeError("KeyedBags: expected either offsets or lengths")
        if lengths is not None:
            offsets = _offsets_from(lengths, len(keys))
        self._keys = list(keys)
        self._values = values
        self._offsets: Tensor = offsets
        self._weights = weights

    @classmethod
    def from_lengths(
        cls, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> "KeyedBags":
        """`lengths` is the size of each bag, as `[len(keys) * batch]` or `[len(keys), batch]`."""
        return cls(keys, values, weights=weights, lengths=lengths)

    @classmethod
    def from_dict(
        cls, bags: Mapping[str, Any], weights: Mapping[str, Any] | None = None
    ) -> "KeyedBags":
        """Joins the bags of each key.

        Args:
            bags: For each key, a list with a bag or an id for each sample; a tensor or array of
                `[batch]` or `[batch, hotness]`; a jagged nested tensor; or a `JaggedTensor`.
            weights: The factors of some keys, in the shape of their bags. The others get ones.
        """
        values, lengths, factors = join_bags(bags, weights or {})
        return cls(list(bags), values, weights=factors, lengths=lengths)

    @classmethod
    def from_arrow(cls, data: Any, columns: Sequence[str] | None = None) -> "KeyedBags":
        """`cuembed.from_arrow` as a batch on the CPU, with a key for each column."""
        keys, ids, offsets = read_columns(data, columns)
        return cls(keys, torch.from_numpy(ids), torch.from_numpy(offsets))

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        return self._offsets

    def lengths(self) -> Tensor:
        return self._offsets.diff()

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return (self._offsets.shape[0] - 1) // len(self._keys)

    def device(self) -> torch.device:
        return self._values.device

    def length_per_key(self) -> list[int]:
        """The number of indices of each key. It waits for the GPU if the host does not know."""
        known = self.length_per_key_or_none()
        return self._count() if known is None else known

    def length_per_key_or_none(self) -> list[int] | None:
        """The same without a wait. The host knows them for a batch that is or was on the CPU."""
        if is_compiling() or is_fake(self._offsets):
            return None
        if self._offsets.is_cpu:
            return self._count() if self._is_well_formed() else None
        if self._counted is not None and self._counted[0] == _stamp(self._offsets):
            return list(self._counted[1])
        return None

    def to(self, device: _Device, non_blocking: bool = False) -> "KeyedBags":
        """The batch on that device. The host still knows its `length_per_key()`."""
        device = torch.device(device)
        moved = self._with(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        if not moved._offsets.is_cpu and (known := self.length_per_key_or_none()) is not None:
            moved._counted = _stamp(moved._offsets), known
        return moved

    def pin_memory(self) -> "KeyedBags":
        """A copy in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self._with(Tensor.pin_memory)

    def record_stream(self, stream: Any) -> None:
        """Keeps the memory from being reused until `stream` has finished its queued work."""
        record_stream((self._values, self._offsets, self._weights), stream)

    def __repr__(self) -> str:
        return f"KeyedBags({self._keys}, {self._values!r}, {self._offsets!r}, {self._weights!r})"

    def _with(self, change: Callable[[Tensor], Tensor]) -> "KeyedBags":
        weights = None if self._weights is None else change(self._weights)
        return type(self)(self._keys, change(self._values), change(self._offsets), weights)

    def _is_well_formed(self) -> bool:
        offsets, keys = self._offsets, len(self._keys)
        return bool(keys and offsets.dim() == 1 and (offsets.shape[0] - 1) % keys == 0)

    def _count(self) -> list[int]:
        if not self._is_well_formed():
            raise ValueError(
                f"KeyedBags: offsets has shape {tuple(self._offsets.shape)}, expected "
                f"{len(self._keys)} keys * batch + 1 entries"
            )
        if not (batch := self.stride()):
            return [0] * len(self._keys)
        return [end - start for start, end in pairwise(self._offsets[::batch].tolist())]


def record_stream(tensors: Iterable[Tensor | None], stream: Any) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(stream)


def _offsets_from(lengths: Tensor, keys: int) -> Tensor:
    if not isinstance(lengths, Tensor) or lengths.is_floating_point():
        found = getattr(lengths, "dtype", type(lengths).__name__)
        raise TypeError(f"KeyedBags: lengths has type {found}, expected a tensor of integers")
    is_flat = lengths.dim() == 1 and keys > 0 and lengths.shape[0] % keys == 0
    if not is_flat and (lengths.dim() != 2 or lengths.shape[0] != keys):
        raise ValueError(
            f"KeyedBags: lengths has shape {tuple(lengths.shape)}, expected ({keys} keys * batch,) "
            f"or ({keys}, batch)"
        )
    return offsets_of(lengths)


def _stamp(offsets: Tensor) -> object:
    """Changes when the next batch is copied into the tensor. Inference tensors have no version."""
    return offsets.data_ptr(), None if offsets.is_inference() else offsets._version


class KeyedEmbeddings:
    """The pooled features side by side, with the methods of TorchRec's `KeyedTensor`."""

    def __init__(self, keys: Sequence[str], length_per_key: Sequence[int], values: Tensor) -> None:
        self._keys = list(keys)
        self._widths = list(length_per_key)
        self._values = values

    def keys(self) -> list[str]:
        return list(self._keys)

    def length_per_key(self) -> list[int]:
        """The width of each feature."""
        return list(self._widths)

    def offset_per_key(self) -> list[int]:
        """The first column of each feature, and the end of the last."""
        return [0, *accumulate(self._widths)]

    def values(self) -> Tensor:
        """`[batch, sum of the widths]`."""
        return self._values

    def key_dim(self) -> int:
        return 1

    def device(self) -> torch.device:
        return self._values.device

    def size_in_bytes(self) -> int:
        return self._values.nbytes

    def to_dict(self) -> dict[str, Tensor]:
        """A view of `[batch, width]` for each feature."""
        return dict(zip(self._keys, self._values.split(self._widths, dim=1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        index = self._keys.index(key)
        return self._values.narrow(1, sum(self._widths[:index]), self._widths[index])

    def to(self, device: _Device, non_blocking: bool = False) -> "KeyedEmbeddings":
        moved = self._values.to(device, non_blocking=non_blocking)
        return KeyedEmbeddings(self._keys, self._widths, moved)

    def record_stream(self, stream: Any) -> None:
        record_stream([self._values], stream)

    @staticmethod
    def regroup(keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each group of keys, those features of any of the results, side by side."""
        features = {key: view for own in keyed_tensors for key, view in own.to_dict().items()}
        if len(features) != sum(len(own.keys()) for own in keyed_tensors):
            raise ValueError("regroup: two of the results have a key in common")
        return [torch.cat([features[key] for key in group], dim=1) for group in groups]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Tensor]:
        """`regroup`, with a name for each group."""
        return dict(zip(keys, KeyedEmbeddings.regroup(keyed_tensors, groups), strict=True))

    def _key_indices(self) -> dict[str, int]:
        """TorchRec's functions ask a `KeyedTensor` for this."""
        return {key: index for index, key in enumerate(self._keys)}


def _register(kind: type, tensors: Sequence[str], others: Sequence[str]) -> None:
    """Shows torch.export and the like which attributes are tensors."""

    def flatten(item: object) -> tuple[list[Any], list[Any]]:
        return [getattr(item, name) for name in tensors], [getattr(item, name) for name in others]

    def flatten_with_keys(item: object) -> tuple[list[Any], list[Any]]:
        children, context = flatten(item)
        return list(zip(map(GetAttrKey, tensors), children, strict=True)), context

    def unflatten(children: Iterable[Any], context: list[Any]) -> Any:
        # The children may be placeholders, which the constructor would refuse.
        item: Any = object.__new__(kind)
        for name, value in zip([*others, *tensors], [*context, *children], strict=True):
            setattr(item, name, value)
        return item

    register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"cuembed.torch.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_register(KeyedBags, ["_values", "_offsets", "_weights"], ["_keys"])
_register(KeyedEmbeddings, ["_values"], ["_keys", "_widths"])
# These are plain data. A saved exported program holds its example batch, and loads it this way.
torch.serialization.add_safe_globals([KeyedBags, KeyedEmbeddings])
