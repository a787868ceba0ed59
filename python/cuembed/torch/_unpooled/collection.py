from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _private
from .._collection import LocalCollection, Tables
from .._lookup.declared import Features, read_features
from .._lookup.features import key_numbers, unpack
from .._lookup.gradients import is_capturing
from .._modules import Embedding
from .._set_plan import DeclaredSet
from .results import JaggedEmbeddings

NAME = "EmbeddingCollection"


class EmbeddingCollection(LocalCollection):
    """Many tables behind named features, with a row of the result for each index.

    The tables of one width and type are looked up together, by a `cuembed.TableSet`. Table `name`
    is the parameter `embeddings.<name>.weight`, as in TorchRec. Every setting of that submodule is
    honoured. With one other than `padding_idx`, the features are looked up one by one.

    A batch's weights are ignored. Unless its `length_per_key_or_none()` gives each key's count of
    indices, a call waits for the GPU once.

    Args:
        tables, features, sparse, device, dtype: As for `EmbeddingBagCollection`. Each result has
            its table's width and type.
        need_indices: Gives each result its indices, as its `weights()`.
    """

    _name, _kind, _holder = NAME, Embedding, "embeddings"

    def __init__(
        self,
        tables: Tables,
        *,
        features: Features | None = None,
        need_indices: bool = False,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        declared = read_features(NAME, tables, features)
        options = {name: {"sparse": sparse} for name in tables}
        super().__init__(tables, declared, options, device, dtype)
        self._need_indices = bool(need_indices)

    if TYPE_CHECKING:

        def forward(self, features: Any) -> dict[str, JaggedEmbeddings]:
            """Returns the rows of every feature of a `KeyedBags` or a `KeyedJaggedTensor`."""

    def _as_sets(self, modules: list[Any]) -> list[DeclaredSet]:
        alike: dict[tuple[int, torch.dtype], list[int]] = {}
        for feature, table in enumerate(self._places):
            weight = modules[table].weight
            alike.setdefault((weight.shape[1], weight.dtype), []).append(feature)
        return [
            self._as_set(
                modules, sorted({self._places[f] for f in own}), own, ["concat"] * len(own)
            )
            for own in alike.values()
        ]

    def _look_up(self, features: Any, sets: Sequence[Any]) -> dict[str, JaggedEmbeddings]:
        batch = _Batch(self._keys, features)
        rows: dict[str, Tensor] = {}
        for own in sets:
            rows.update(zip(own.names, batch.look_up(own), strict=True))
        if not sets:
            modules = list(self._table_modules().values())
            for name, key, table in zip(self._features, self._keys, self._places, strict=True):
                rows[name] = modules[table](batch.indices_of(key))
        results = {}
        for name, key in zip(self._features, self._keys, strict=True):
            indices = batch.indices_of(key) if self._need_indices else None
            bags = batch.offsets, batch.numbers[key] * batch.size, batch.size
            results[name] = JaggedEmbeddings._within(rows[name], indices, bags)
        return results


class _Batch:
    """A batch whose count of indices for each key is known on the host."""

    def __init__(self, wanted: list[str], features: Any) -> None:
        self.keys, self.indices, self.offsets, _ = unpack(NAME, features, False)
        if self.indices.dim() != 1:
            shape = tuple(self.indices.shape)
            raise ValueError(f"{NAME}: values has shape {shape}, expected one axis")
        self.numbers = key_numbers(NAME, wanted, self.keys)
        self.size = (self.offsets.shape[0] - 1) // len(self.keys)
        self.counts = self._read_counts(features)
        self._pieces: Sequence[Tensor] = ()
        self._device_counts: Sequence[Tensor] = ()

    def indices_of(self, key: str) -> Tensor:
        if not self._pieces:
            self._pieces = self.indices.split(self.counts)
        return self._pieces[self.numbers[key]]

    def look_up(self, table_set: Any) -> Sequence[Tensor]:
        """The rows of each of a table set's features."""
        numbers = [self.numbers[key] for key in table_set.keys]
        if len(numbers) == len(self.keys) == len(set(numbers)):
            rows = table_set.look_up(self.keys, (self.indices, self.offsets, None), self.counts)
            return [rows[number] for number in numbers]
        # The output has a row for each index, so the set is given only its own, as one bag a key.
        indices = torch.cat([self.indices_of(key) for key in table_set.keys])
        if not self._device_counts:
            self._device_counts = [*self._cuts().diff().split(1), self.offsets.new_zeros(1)]
        offsets = torch.cat([self._device_counts[number] for number in (-1, *numbers)]).cumsum(0)
        counts = [self.counts[number] for number in numbers]
        return table_set.look_up(None, (indices, offsets, None), counts)

    def _cuts(self) -> Tensor:
        """Where each key's indices begin, and the last one's end."""
        if torch.compiler.is_compiling():
            # A slice's step cannot be 0, so a program that had one would refuse an empty batch.
            keys = torch.arange(len(self.keys) + 1, device=self.offsets.device)
            return self.offsets[keys * self.size]
        return self.offsets[:: self.size] if self.size else self.offsets.expand(len(self.keys) + 1)

    def _read_counts(self, features: Any) -> list[int]:
        is_told = hasattr(features, "length_per_key_or_none")
        counts = features.length_per_key_or_none() if is_told else None
        if counts is None:
            if not torch.compiler.is_compiling() and is_capturing(self.offsets):
                raise RuntimeError(
                    f"{NAME}: under CUDA graph capture the host must know each key's count of "
                    "indices; make the batch on the CPU, and move it with to()"
                )
            counts = [end - start for start, end in pairwise(self._cuts().tolist())]
        nnz = self.indices.shape[0]
        if torch.compiler.is_compiling() or _private.is_fake(self.offsets):
            for count in counts:
                _private.check(count >= 0)
            _private.check(sum(counts) == nnz)
        elif len(counts) != len(self.keys) or min(counts) < 0 or sum(counts) != nnz:
            raise ValueError(
                f"{NAME}: the offsets give the {len(self.keys)} keys {list(counts)} indices, "
                f"expected them to run from 0 to the {nnz} indices without falling"
            )
        return list(counts)
