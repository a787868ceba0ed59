"""What goes into an `EmbeddingBagCollection` and what comes out, shaped as in TorchRec."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ._private import GetAttrKey, register_pytree_node


class KeyedBags:
    """A batch of bags for each named feature, for programs without TorchRec's `KeyedJaggedTensor`.

    Args:
        keys: The features' names.
        values: All indices, one feature after another.
        offsets: `len(keys) * batch + 1` of them. Bag `f * batch + b` is feature `f` of sample `b`.
        weights: One factor for each index.
    """

    def __init__(
        self, keys: Sequence[str], values: Tensor, offsets: Tensor, weights: Tensor | None = None
    ) -> None:
        self._keys = list(keys)
        self._values = values
        self._offsets = offsets
        self._weights = weights

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        return self._offsets

    def weights_or_none(self) -> Tensor | None:
        return self._weights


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

    def values(self) -> Tensor:
        """`[batch, sum of the widths]`."""
        return self._values

    def to_dict(self) -> dict[str, Tensor]:
        """A view of `[batch, width]` for each feature."""
        return dict(zip(self._keys, self._values.split(self._widths, dim=1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        index = self._keys.index(key)
        return self._values.narrow(1, sum(self._widths[:index]), self._widths[index])


def _register(kind: type, tensors: Sequence[str], others: Sequence[str]) -> None:
    """Shows torch.export and the like which attributes are tensors."""

    def flatten(item: object) -> tuple[list[Any], list[Any]]:
        return [getattr(item, name) for name in tensors], [getattr(item, name) for name in others]

    def flatten_with_keys(item: object) -> tuple[list[Any], list[Any]]:
        children, context = flatten(item)
        return list(zip(map(GetAttrKey, tensors), children, strict=True)), context

    def unflatten(children: Iterable[Any], context: list[Any]) -> Any:
        return kind(*context, *children)

    register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"cuembed.torch.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_register(KeyedBags, ["_values", "_offsets", "_weights"], ["_keys"])
_register(KeyedEmbeddings, ["_values"], ["_keys", "_widths"])
