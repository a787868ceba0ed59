from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._tables.cached import CachedTable
from . import _private
from ._autograd.dispatch import is_inference, is_recorded, run
from ._functional import check_mode
from ._keyed import KeyedEmbeddings
from ._lookup.calls import Lookup
from ._lookup.features import read_batch, read_names, shape_of
from ._modules import EmbeddingBag
from ._set_plan import NAME, SetPlan
from ._tables.cached import CachedWeight, as_weight
from ._tables.moves import TableModule
from ._tables.sets import BoundSet, bind, remember

# The compiler's guards and wrappers take some microseconds for each table, in every step. From this
# count on, that is more than cutting the graph costs.
_LEAST_UNCOMPILED_FEATURES = 16


class BagCollection(TableModule):
    """What the plain and the sharded collection share."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        remember(self)

    def _tables_by_name(self) -> dict[str, Tensor]:
        tables = {name: bag._parameters.get("weight") for name, bag in self.embedding_bags.items()}
        return {name: table for name, table in tables.items() if table is not None}

    def _bound_set(self) -> tuple[BoundSet, list[Tensor]] | None:
        raise NotImplementedError


class EmbeddingBagCollection(BagCollection):
    """Many tables behind named features, looked up together by a `cuembed.TableSet`.

    Table `name` is the parameter `embedding_bags.<name>.weight`, as in TorchRec. A setting of that
    submodule, such as `padding_idx`, is honoured; the features are then looked up one by one.

    Args:
        tables: For each name, `(rows, width)` of a new table drawn from N(0, 1), or a tensor or
            a `cuembed.CachedTable` to use as it is.
        mode: `"sum"`, `"mean"` or `"max"`, for all tables or as a dict by table.
        features: The table of each feature, in the order of the output. By default each table is a
            feature of its own name.
        sparse: Gives sparse gradients.
        device, dtype: Those of the new tables. All tables share the device. If their types differ,
            the result is float32, or float64 if a table is.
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
        features, modes = read_names(NAME, tables, features, mode)
        self.embedding_bags = nn.ModuleDict()
        for name, table in tables.items():
            check_mode(NAME, modes[name], False, False, sparse)
            options = {"mode": modes[name], "sparse": sparse, "device": device, "dtype": dtype}
            self.embedding_bags[name] = _new_bag(name, as_weight(table), options)
        indices = {name: index for index, name in enumerate(tables)}
        self._features = list(features)
        # The index of each feature's table. Pickles hold it under this name.
        self._places = tuple(indices[name] for name in features.values())
        remember(self)

    def forward(self, features: Any) -> KeyedEmbeddings:
        """Pools every feature's bags.

        Args:
            features: A `KeyedBags`, TorchRec's `KeyedJaggedTensor`, or anything with `keys()`,
                `values()`, and `offsets()` or `lengths()`. Weights from its `weights_or_none()`
                multiply the rows. It may have other keys too, and any order.

        Raises:
            IndexError, ValueError: As for `embedding_bag`. A bad index is reported with its
                feature's index in the output.
        """
        if _private.is_transformed():
            raise NotImplementedError(f"{NAME} does not run under torch.func or forward-mode AD")
        if not is_recorded():
            return self._eagerly(features)
        if len(self._features) >= _LEAST_UNCOMPILED_FEATURES and _private.may_break_graph():
            return _uncompiled(self, features)
        return self._without_plan(features)

    def _eagerly(self, features: Any) -> KeyedEmbeddings:
        attributes: Any = vars(self)
        bags = self._modules["embedding_bags"]._modules
        plan = attributes.get("_plan")
        if not isinstance(plan, SetPlan) or not plan.holds(bags, self.training):
            plan = attributes["_plan"] = self._new_plan(attributes.pop("_plan", None))
        if plan is None:
            return self._without_plan(features)
        return KeyedEmbeddings(self._features, plan.widths, plan.look_up(features))

    def _new_plan(self, earlier: object) -> SetPlan | None:
        bags = self.embedding_bags._modules
        tables = list(self._tables_by_name().values())
        # Tensors that stand in for the parameters, as under functional_call, must not be kept.
        are_own = all(type(t) in (nn.Parameter, CachedWeight) and not t.is_meta for t in tables)
        if not are_own or not all(isinstance(bag, EmbeddingBag) for bag in bags.values()):
            return None
        bound = self._bound_set()
        return None if bound is None else SetPlan(self, bags, bound[0], earlier)

    def _without_plan(self, features: Any) -> KeyedEmbeddings:
        indices, offsets, weights, is_partial = read_batch(NAME, self._features, features)
        bags = list(self.embedding_bags.values())
        if (modes := self._modes_as_set(bags)) is None:
            own = [bags[i] for i in self._places]
            outs = _one_by_one(own, indices, offsets, weights, is_partial)
            return KeyedEmbeddings(self._features, [o.shape[1] for o in outs], torch.cat(outs, 1))
        tables = [bag.weight for bag in bags]
        options = bags[0].sparse, self._places, is_partial, is_inference(self.training)
        values = run(tables, Lookup(indices, offsets, weights, modes, None, False, *options))
        return KeyedEmbeddings(self._features, [tables[i].shape[1] for i in self._places], values)

    def _modes_as_set(self, bags: list[Any]) -> str | None:
        """The features' modes, or None if a submodule has a setting that a table set lacks."""
        sparse, training = getattr(bags[0], "sparse", None), self.training
        for bag in bags:
            if (
                type(bag).forward is not EmbeddingBag.forward
                or bag.padding_idx is not None
                or bag.max_norm is not None
                or bag.scale_grad_by_freq
                or bag.sparse != sparse
                or bag.training != training
                or bag._forward_hooks
                or bag._forward_pre_hooks
                or bag._backward_hooks
                or bag._backward_pre_hooks
            ):
                return None
        return " ".join([bags[i].mode for i in self._places])

    def _bound_set(self) -> tuple[BoundSet, list[Tensor]] | None:
        bags, tables = list(self.embedding_bags.values()), list(self._tables_by_name().values())
        modes = self._modes_as_set(bags)
        if modes is None or len(tables) != len(bags):
            return None
        return bind(tables, self._places, modes), tables

    def extra_repr(self) -> str:
        return f"features={self._features}"


_uncompiled = _private.disable_dynamo(EmbeddingBagCollection._eagerly)


def _one_by_one(
    bags: list[Any], indices: Tensor, offsets: Tensor, weights: Tensor | None, is_partial: bool
) -> list[Tensor]:
    """Calls each feature's submodule. On a GPU it waits once, to cut the indices."""
    batch = (len(offsets) - 1) // len(bags)
    cuts = offsets[torch.arange(len(bags) + 1, device=offsets.device) * batch].tolist()
    ends_well = cuts[-1] <= len(indices) if is_partial else cuts[-1] == len(indices)
    if cuts[0] != 0 or cuts != sorted(cuts) or not ends_well:
        raise ValueError(
            f"{NAME}: the features' offsets begin at {cuts[:-1]} and end at {cuts[-1]}, expected "
            f"them to run from 0 to the {len(indices)} indices without falling"
        )
    sizes = [end - start for start, end in pairwise([*cuts, len(indices)])]
    factors = [None] * len(sizes) if weights is None else weights.split(sizes)
    results = []
    for f, (bag, own, factor) in enumerate(zip(bags, indices.split(sizes), factors, strict=False)):
        starts = offsets[f * batch : (f + 1) * batch + bool(bag.include_last_offset)] - cuts[f]
        results.append(bag(own, starts, factor))
    return results


def _new_bag(name: str, table: object, options: dict[str, Any]) -> EmbeddingBag:
    shape = shape_of(NAME, name, table)
    if not isinstance(table, Tensor):
        return EmbeddingBag(*shape, **options)
    bag = EmbeddingBag(*shape, _weight=table, **options)
    if isinstance(table, nn.Parameter):
        bag.weight = table
    return bag
