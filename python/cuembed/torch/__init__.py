"""PyTorch's embedding functions and modules on cuembed's kernels, with autograd.

    from cuembed.torch import EmbeddingBag    # in place of torch.nn.EmbeddingBag
    cuembed.torch.convert(model)              # or, for a model that is already built

`cuembed.torch.optim` has the optimizers that fuse the gradient with the update.
"""

# Pickles name the module of each public class and function, so none of these may move.
from . import optim
from ._clip import clip_grad_norm_
from ._collection import EmbeddingBagCollection
from ._convert import convert, revert
from ._functional import embedding, embedding_bag
from ._gemv import gemv
from ._group_index import group_index_add, group_index_select
from ._jagged import bag_ids, dense_to_jagged, jagged_to_dense
from ._keyed import KeyedBags, KeyedEmbeddings
from ._modules import Embedding, EmbeddingBag
from ._quantize import quantize_tables
from ._sharding.collection import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
from ._sharding.placement import Placement
from ._sharding.plan import ShardingPlan
from ._sharding.topology import Topology
from ._tables.config import TableConfig
from ._top_k import top_k
from ._unpooled.collection import EmbeddingCollection
from ._unpooled.results import JaggedEmbeddings

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "JaggedEmbeddings",
    "KeyedBags",
    "KeyedEmbeddings",
    "Placement",
    "ShardedEmbeddingBagCollection",
    "ShardedEmbeddingCollection",
    "ShardingPlan",
    "TableConfig",
    "Topology",
    "bag_ids",
    "clip_grad_norm_",
    "convert",
    "dense_to_jagged",
    "embedding",
    "embedding_bag",
    "gemv",
    "group_index_add",
    "group_index_select",
    "jagged_to_dense",
    "optim",
    "quantize_tables",
    "revert",
    "top_k",
]
