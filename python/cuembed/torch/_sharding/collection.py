from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._collection import EmbeddingBagCollection
from .._keyed import KeyedEmbeddings
from .._lookup.declared import Features
from .._unpooled.collection import EmbeddingCollection
from .._unpooled.results import JaggedEmbeddings
from .base import ShardedCollection
from .plan import Placements, Tables
from .results import PendingJagged, PendingPooled
from .topology import Topology

_FOR_THE_PLAN = (
    *("features", "dtype", "placement", "lookups", "batch_size", "skew", "optimizer", "memory"),
    "topology",
)


class ShardedEmbeddingBagCollection(ShardedCollection):
    """An `EmbeddingBagCollection` whose tables are spread over the ranks of `torch.distributed`.

    Each rank brings its own batch, of any size, and gets that batch's results. Every rank must
    construct it, call it and run backward through it, in the same order. The tables' gradients are
    averaged over the ranks, as `DistributedDataParallel` averages those of the dense layers, and
    go to an optimizer from `cuembed.torch.optim`.

    `embedding_bags.<name>.weight` is this rank's shard of a table, and may be empty. The state dict
    has it as a `DTensor` of the whole, for `torch.distributed.checkpoint`.

    Args:
        tables: For each name, the `TableConfig` or the `(rows, width)` of a new table, or a tensor
            from which each rank copies its shard. A memory-mapped one is read only there. From a
            `cuembed.DynamicTable`, each makes one for its share of the ids and of `max_rows`. All
            have one type, and none a `padding_idx`.
        mode, features, is_weighted: As for `EmbeddingBagCollection`. The features of one table
            have one mode.
        placement, lookups, batch_size, skew, optimizer, memory, topology: As for `ShardingPlan`,
            which `placement` may be.
        process_group: The ranks; by default all.
        device: This rank's; by default PyTorch's default device. On `"meta"` nothing is allocated
            until `to_empty`.
        dtype: By default that of the given tensors, or else PyTorch's default.

    Attributes:
        plan: The `ShardingPlan` in use.
    """

    _name = "ShardedEmbeddingBagCollection"

    def __init__(
        self,
        tables: Tables,
        *,
        mode: str | Mapping[str, str],
        features: Features | None = None,
        is_weighted: bool | None = None,
        placement: Placements = None,
        lookups: Mapping[str, float] | None = None,
        batch_size: int = 1024,
        skew: float = 1.0,
        optimizer: Any = None,
        memory: float | None = None,
        topology: Topology | None = None,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # The plan takes "concat" as one mode for all tables, and refuses it in a dict.
        options = _plan_options(locals(), dict.fromkeys(tables, mode) if mode == "concat" else mode)
        super().__init__(tables, options, is_weighted, process_group, device)
        self._is_weighted = is_weighted
        self._names = [feature.name for feature in self.plan._features]
        self._widths = [self.plan._tables[feature.table].width for feature in self.plan._features]

    # It cannot be compiled, since the sizes of its exchanges depend on the data.
    @_private.disable_dynamo
    def forward(self, features: Any) -> KeyedEmbeddings:
        """Pools every feature's bags, which it takes as `EmbeddingBagCollection` does.

        The batch may also be on the host. The results travel until their numbers are first used.

        Raises:
            IndexError, ValueError, TypeError: This rank's batch is bad. On a GPU too, this call
                raises it.
            RuntimeError: Another rank's batch is bad, or it is in another call. All
                ranks may go on with their next one.
        """
        if self._peers.is_alone():
            return self._look_up_alone(features)
        return PendingPooled(self._names, self._widths, self._begin(features)[1])

    def _new_twin(self, tables: Mapping[str, Tensor]) -> EmbeddingBagCollection:
        return EmbeddingBagCollection(
            tables,
            mode={name: table.mode for name, table in self.plan._tables.items()},
            features=[(feature.key, feature.table) for feature in self.plan._features],
            is_weighted=self._is_weighted,
        )


class ShardedEmbeddingCollection(ShardedCollection):
    """An `EmbeddingCollection` whose tables are spread over the ranks of `torch.distributed`.

    A rank sends each distinct id of its batch once, and gets its row once. All else is as in
    `ShardedEmbeddingBagCollection`, with a shard in `embeddings.<name>.weight`.

    Args:
        need_indices: Gives each result its indices, as its `weights()`.
        lookups: The mean length of a sequence, for the features where it is not 1.
    """

    _name, _holder = "ShardedEmbeddingCollection", "embeddings"

    def __init__(
        self,
        tables: Tables,
        *,
        features: Features | None = None,
        need_indices: bool = False,
        placement: Placements = None,
        lookups: Mapping[str, float] | None = None,
        batch_size: int = 1024,
        skew: float = 1.0,
        optimizer: Any = None,
        memory: float | None = None,
        topology: Topology | None = None,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, _plan_options(locals(), "concat"), False, process_group, device)
        self._need_indices = bool(need_indices)

    @_private.disable_dynamo
    def forward(self, features: Any) -> dict[str, JaggedEmbeddings]:
        """Looks up every feature. The batch and the errors are those of the pooled collection."""
        if self._peers.is_alone():
            return self._look_up_alone(features)
        batch, pending = self._begin(features)
        results: dict[str, JaggedEmbeddings] = {}
        for number, (key, first, count) in enumerate(batch.on_host.T.tolist()):
            indices = batch.indices[first : first + count] if self._need_indices else None
            bags = batch.offsets, key * batch.size, batch.size
            results[self.plan._features[number].name] = PendingJagged(
                pending, number, indices, bags
            )
        return results

    def _new_twin(self, tables: Mapping[str, Tensor]) -> EmbeddingCollection:
        features = [(feature.key, feature.table) for feature in self.plan._features]
        return EmbeddingCollection(tables, features=features, need_indices=self._need_indices)


def _plan_options(arguments: Mapping[str, Any], mode: object) -> dict[str, Any]:
    return {name: arguments[name] for name in _FOR_THE_PLAN} | {"mode": mode}
