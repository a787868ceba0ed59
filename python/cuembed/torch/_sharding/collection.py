import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _private
from .._collection import Collection
from .._keyed import KeyedEmbeddings
from .._lookup.declared import Features
from .._tables.config import TableConfig, config_of, draw_seed
from .._tables.names import module_dict
from .._tables.sets import BoundSet, remember
from .buckets import NAME
from .ddp import watch_for_ddp
from .exchange import Peers, describe, raise_shared
from .placement import Placement
from .plan import ShardingPlan
from .pooling import Pooling
from .shard import Shard, ShardedBag

_numbers = itertools.count()


class ShardedEmbeddingBagCollection(Collection):
    """An `EmbeddingBagCollection` whose tables are spread over the ranks of `torch.distributed`.

    Each rank brings its own batch, of any size, and gets that batch's results. Every rank must
    construct it, call it and run backward through it, in the same order. The tables' gradients are
    averaged over the ranks, as `DistributedDataParallel` averages those of the dense layers, and
    go to an optimizer from `cuembed.torch.optim`.

    `embedding_bags.<name>.weight` is this rank's shard of a table, and may be empty. The state dict
    has it as a `DTensor` of the whole, for `torch.distributed.checkpoint`.

    Args:
        tables: For each name, the `TableConfig` or the `(rows, width)` of a new table, or a tensor
            from which each rank copies its shard. A memory-mapped one is read only there. All have
            one type, and none a `padding_idx`.
        mode, features, is_weighted: As for `EmbeddingBagCollection`. The features of one table
            have one mode.
        placement, lookups, batch_size, memory: As for `ShardingPlan`, which `placement` may be.
        process_group: The ranks; by default all.
        device: This rank's; by default PyTorch's default device.
        dtype: By default that of the given tensors, or else PyTorch's default.

    Attributes:
        plan: The `ShardingPlan` in use.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int] | TableConfig | Tensor],
        *,
        mode: str | Mapping[str, str],
        features: Features | None = None,
        is_weighted: bool | None = None,
        placement: str | Placement | Mapping[str, str | Placement] | None = None,
        lookups: Mapping[str, float] | None = None,
        batch_size: int = 1024,
        memory: float | None = None,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        peers = Peers(process_group)
        error, layout = None, None
        try:
            peers.device = torch.empty(0, device=device).device
            self.plan = ShardingPlan(
                tables,
                peers.size,
                mode=mode,
                features=features,
                dtype=dtype,
                placement=placement,
                lookups=lookups,
                batch_size=batch_size,
                memory=memory,
            )
            self.embedding_bags = _allocate(self.plan, peers)
            layout = (
                self.plan._tables,
                list(self.plan),
                self.plan._features,
                {name: own.init for name, own in tables.items() if isinstance(own, TableConfig)},
                self.plan._dtype,
            )
        except Exception as caught:
            error = caught
        own = describe(error), layout, draw_seed(), next(_numbers)
        messages, layouts, seeds, numbers = zip(*peers.gather(own), strict=True)
        if any(messages):
            raise_shared(messages, error)
        if differing := [rank for rank, other in enumerate(layouts) if other != layouts[0]]:
            raise ValueError(
                f"{NAME}: rank {differing[0]} has other tables, features or placements than rank 0"
            )
        _fill(self._table_modules(), tables, seeds[0], peers)
        self._pooling = Pooling(self._table_modules(), self.plan._features, peers, is_weighted)
        peers.collection = numbers[0]
        remember(self)
        watch_for_ddp()

    # It cannot be compiled, since the sizes of its exchanges depend on the data.
    @_private.disable_dynamo
    def forward(self, features: Any) -> KeyedEmbeddings:
        """Pools every feature's bags, which it takes as `EmbeddingBagCollection` does.

        Raises:
            IndexError, ValueError, TypeError: This rank's batch is bad. On a GPU too, this call
                raises it.
            RuntimeError: Another rank's batch is bad, or it is in another call. All
                ranks may go on with their next one.
        """
        widths = [table.width for table in self._pooling.routes.tables]
        return KeyedEmbeddings(self._pooling.features, widths, self._pooling(features))

    def _bound_sets(self) -> list[tuple[BoundSet, list[Tensor]]]:
        own = self._pooling.shards.bound_set()
        return [] if own is None else [own]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Checks all the tables before their own modules load any."""
        for name, bag in self._table_modules().items():
            if isinstance(given := state_dict.get(f"{prefix}embedding_bags.{name}.weight"), Tensor):
                bag._shard.own_shard(given)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> Any:
        return next(iter(self._table_modules().values())).__getstate__()

    def extra_repr(self) -> str:
        return f"features={self._pooling.features}"


def _allocate(plan: ShardingPlan, peers: Peers) -> nn.ModuleDict:
    device = peers.device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{NAME}: the device is {device}, expected the CPU or a CUDA device")
    shards = {name: Shard(plan._tables[name], peers) for name in plan}
    return module_dict({name: ShardedBag(shards[name], device, plan._dtype) for name in plan})


def _fill(bags: Mapping[str, Any], tables: Mapping[str, object], seed: int, peers: Peers) -> None:
    for name, given in tables.items():
        shard, own = bags[name]._shard, bags[name].weight.detach()
        if isinstance(given, Tensor):
            own.copy_(shard.cut(given.detach()))
        else:
            shard.draw(own, config_of(NAME, name, given)._initializer(), seed)
        if shard.table.placement.kind == "replicated":
            dist.broadcast(own, group=peers.group, group_src=0)
