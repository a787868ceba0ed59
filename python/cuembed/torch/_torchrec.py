"""Runs TorchRec's two collections on cuembed's. TorchRec is never imported unless it is in use.

A converted collection keeps its attributes, and gains one of ours over the same submodules. That
one is not a submodule itself, or the state dict would have every table twice.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from . import _private
from ._collection import EmbeddingBagCollection
from ._tables.moves import TableModule
from ._unpooled.collection import EmbeddingCollection

_MODULES = "torchrec.modules.embedding_modules"
_Pairs = list[tuple[str, str]]


class _Converted(ABC, TableModule):
    """Comes before TorchRec's class among the bases.

    TorchRec's begin with `ABC` too. Python changes an object's class only to one of that layout.
    """

    # The name of the ModuleDict of tables, in their collection and in ours.
    _holder: ClassVar[str]

    @staticmethod
    @abstractmethod
    def _new_twin(theirs: Any, tables: dict[str, Tensor], pairs: _Pairs) -> nn.Module:
        """`pairs` has the key and the table of each feature."""

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        self._cuembed_twin.training = mode
        return self

    def _twin_takes(self, features: Any) -> bool:
        """Otherwise TorchRec's own `forward` runs, which calls the converted tables one by one."""
        if _private.is_transformed():
            return False
        if self._cuembed_twin._modules[self._holder] is not self._modules[self._holder]:
            return False
        if not isinstance(features, sys.modules[_MODULES].KeyedJaggedTensor):
            return hasattr(type(features), "offsets")
        return not features.variable_stride_per_key() and features.inverse_indices_or_none() is None


class _Pooled(_Converted):
    _holder = "embedding_bags"

    @staticmethod
    def _new_twin(theirs: Any, tables: dict[str, Tensor], pairs: _Pairs) -> nn.Module:
        options: Any = {"mode": "sum", "features": pairs, "is_weighted": theirs.is_weighted()}
        return EmbeddingBagCollection(tables, **options)

    def forward(self, features: Any) -> Any:
        if not self._twin_takes(features):
            return super().forward(features)
        values = self._cuembed_twin.forward(features).values().float()
        keyed_tensor = sys.modules[_MODULES].KeyedTensor
        return keyed_tensor(self._embedding_names, self._lengths_per_embedding, values)


class _Unpooled(_Converted):
    _holder = "embeddings"

    @staticmethod
    def _new_twin(theirs: Any, tables: dict[str, Tensor], pairs: _Pairs) -> nn.Module:
        return EmbeddingCollection(tables, features=pairs, need_indices=theirs.need_indices())

    def forward(self, features: Any) -> Any:
        if not self._twin_takes(features):
            return super().forward(features)
        jagged_tensor = sys.modules[_MODULES].JaggedTensor
        return {
            name: jagged_tensor(own.values().float(), own.weights_or_none(), own.lengths())
            for name, own in self._cuembed_twin.forward(features).items()
        }


def mixins() -> dict[type, type]:
    """For each of TorchRec's collections, the base that makes it run on cuembed."""
    if (theirs := sys.modules.get(_MODULES)) is None:
        return {}
    return {theirs.EmbeddingBagCollection: _Pooled, theirs.EmbeddingCollection: _Unpooled}


def has_own_kernels(module: nn.Module) -> bool:
    """Whether it is a collection that TorchRec has sharded, fused or quantized."""
    if (theirs := sys.modules.get(_MODULES)) is None or isinstance(module, tuple(mixins())):
        return False
    sharded = getattr(sys.modules.get("torchrec.distributed.types"), "ShardedModule", ())
    kinds = theirs.EmbeddingBagCollectionInterface, theirs.EmbeddingCollectionInterface, sharded
    return isinstance(module, kinds)


def _mixin_for(collection: nn.Module) -> Any:
    return next(ours for theirs, ours in mixins().items() if isinstance(collection, theirs))


def tables_of(collection: nn.Module) -> dict[str, nn.Module]:
    """The submodules of a collection of TorchRec's, by name."""
    return dict(collection._modules[_mixin_for(collection)._holder])


def new_twin(collection: nn.Module) -> nn.Module:
    """A collection of ours that shares the submodules of this one of TorchRec's."""
    mixin = _mixin_for(collection)
    holder = collection._modules[mixin._holder]
    keys = zip(holder, collection._feature_names, strict=True)
    pairs = [(key, table) for table, own in keys for key in own]
    twin = mixin._new_twin(collection, {name: own.weight for name, own in holder.items()}, pairs)
    twin._modules[mixin._holder], twin.training = holder, collection.training
    return twin
