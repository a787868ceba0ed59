from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._cached import CachedTable
from ._cached import as_weight
from ._dispatch import is_transformed, run
from ._features import read_batch, read_names, shape_of
from ._functional import check_mode
from ._keyed import KeyedEmbeddings
from ._lookup import Lookup
from ._modules import EmbeddingBag
from ._sets import ModuleOfSets

_NAME = "EmbeddingBagCollection"


class EmbeddingBagCollection(ModuleOfSets):
    """Many tables behind named features, looked up together by a `cuembed.TableSet`.

    Table `name` is the parameter `embedding_bags.<name>.weight`, as in TorchRec.

    Args:
        tables: For each name, `(rows, width)` of a new table drawn from N(0, 1), or a tensor or
            a `cuembed.CachedTable` to use as it is.
        mode: `"sum"`, `"mean"` or `"max"`, for all tables or as a dict by table.
        features: The table of each feature, in the order of the output. By default each table is a
            feature of its own name.
        sparse: Gives sparse gradients.
        device, dtype: Those of the new tables. All tables share them.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int] | Tensor | CachedTable],
        *,
        mode: str | Mapping[str, str],
        features: Mapping[str, str] | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features, modes = read_names(_NAME, tables, features, mode)
        self.embedding_bags = nn.ModuleDict()
        for name, table in tables.items():
            check_mode(_NAME, modes[name], False, False, sparse)
            options = {"mode": modes[name], "sparse": sparse, "device": device, "dtype": dtype}
            self.embedding_bags[name] = _new_bag(name, as_weight(table), options)
        places = {name: place for place, name in enumerate(tables)}
        self._features = list(features)
        self._places = tuple(places[name] for name in features.values())
        self._modes = " ".join(modes[name] for name in features.values())
        self._sparse = sparse

    def forward(self, features: Any) -> KeyedEmbeddings:
        """Pools every feature's bags.

        Args:
            features: A `KeyedBags`, TorchRec's `KeyedJaggedTensor`, or anything with `keys()`,
                `values()`, and `offsets()` or `lengths()`. Weights from its `weights_or_none()`
                multiply the rows. Other keys, or another order, cost a copy of the indices.

        Raises:
            IndexError, ValueError: As for `embedding_bag`. A bad index is reported with its
                feature's place in the output.
        """
        if is_transformed():
            raise NotImplementedError(f"{_NAME} does not run under torch.func or forward-mode AD")
        indices, offsets, weights, is_partial = read_batch(_NAME, self._features, features)
        tables = [bag.weight for bag in self.embedding_bags.values()]
        options = self._modes, None, False, self._sparse, self._places, is_partial
        values = run(tables, Lookup(indices, offsets, weights, *options))
        return KeyedEmbeddings(self._features, [tables[i].shape[1] for i in self._places], values)

    def extra_repr(self) -> str:
        return f"features={self._features}"


def _new_bag(name: str, table: object, options: dict[str, Any]) -> EmbeddingBag:
    shape = shape_of(_NAME, name, table)
    if not isinstance(table, Tensor):
        return EmbeddingBag(*shape, **options)
    bag = EmbeddingBag(*shape, _weight=table, **options)
    if isinstance(table, nn.Parameter):
        bag.weight = table
    return bag
