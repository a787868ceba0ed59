"""What an `EmbeddingCollection` returns for each feature."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._jagged import jagged_to_dense
from .._keyed import record_stream
from .._private import GetAttrKey, register_pytree_node


class JaggedEmbeddings:
    """A feature's rows, one sample's after another, with the methods of TorchRec's `JaggedTensor`.

    Args:
        values: `[indices, width]`.
        offsets: Where each sample's rows begin, and the last one's end.
        weights: One number for each row.
    """

    def __init__(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
        self._values, self._weights = values, weights
        self._offsets: Tensor | None = offsets
        self._bags: Any = None

    @staticmethod
    def _within(values: Tensor, weights: Tensor | None, bags: Any) -> "JaggedEmbeddings":
        """`bags` is a whole batch's offsets, the feature's first bag and its number of bags.

        Its own offsets take a launch, so they are made only if they are asked for.
        """
        result = JaggedEmbeddings.__new__(JaggedEmbeddings)
        result._values, result._weights, result._offsets, result._bags = values, weights, None, bags
        return result

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        if self._offsets is None:
            offsets, first, count = self._bags
            self._offsets = offsets[first : first + count + 1] - offsets[first]
        return self._offsets

    def lengths(self) -> Tensor:
        if self._offsets is not None:
            return self._offsets.diff()
        offsets, first, count = self._bags
        return offsets[first : first + count + 1].diff()

    def offsets_or_none(self) -> Tensor:
        return self.offsets()

    def lengths_or_none(self) -> Tensor:
        return self.lengths()

    def weights(self) -> Tensor:
        """The indices, from a collection that has `need_indices`."""
        if self._weights is None:
            raise ValueError("JaggedEmbeddings: there are no weights; see need_indices")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def device(self) -> torch.device:
        return self._values.device

    def size_in_bytes(self) -> int:
        tensors = self._values, self.offsets(), self._weights
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def to_dense(self) -> list[Tensor]:
        """Each sample's rows. It waits for the GPU."""
        return list(self._values.split(self.lengths().tolist()))

    def to_dense_weights(self) -> list[Tensor] | None:
        return None if self._weights is None else list(self._weights.split(self.lengths().tolist()))

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor:
        """`[batch, length, width]`. By default that is the longest length, which needs a wait."""
        return self._padded(self._values, desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        if (weights := self._weights) is None:
            return None
        pad = padding_value if weights.is_floating_point() else int(padding_value)
        return self._padded(weights, desired_length, pad)

    def _padded(self, values: Tensor, length: int | None, pad: float) -> Tensor:
        length = max(self.lengths().tolist(), default=0) if length is None else length
        return jagged_to_dense(values, self.offsets(), length, pad=pad)

    def to(
        self, device: torch.device | str | int, non_blocking: bool = False
    ) -> "JaggedEmbeddings":
        return _unflatten(
            None if tensor is None else tensor.to(device, non_blocking=non_blocking)
            for tensor in _flatten(self)[0]
        )

    def record_stream(self, stream: Any) -> None:
        """Keeps the memory from being reused until `stream` has finished its queued work."""
        record_stream(_flatten(self)[0], stream)

    def __repr__(self) -> str:
        return f"JaggedEmbeddings({self._values!r}, {self.offsets()!r}, {self._weights!r})"


def _flatten(item: JaggedEmbeddings) -> tuple[list[Any], None]:
    return [item._values, item.offsets(), item._weights], None


def _flatten_with_keys(item: JaggedEmbeddings) -> tuple[list[Any], None]:
    keys = map(GetAttrKey, ("_values", "_offsets", "_weights"))
    return list(zip(keys, _flatten(item)[0], strict=True)), None


def _unflatten(children: Iterable[Any], context: None = None) -> JaggedEmbeddings:
    return JaggedEmbeddings(*children)


register_pytree_node(
    JaggedEmbeddings,
    _flatten,
    _unflatten,
    serialized_type_name="cuembed.torch.JaggedEmbeddings",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([JaggedEmbeddings])
