from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from .._tables.base import WrappedTable
from . import _private
from ._autograd.dispatch import is_recorded
from ._functional import check_mode, padding_row
from ._keyed import KeyedEmbeddings
from ._lookup.declared import Feature, Features, read_features, read_modes
from ._lookup.features import read_batch, unpack
from ._modules import EmbeddingBag
from ._onnx import refuse_legacy_exporter
from ._parallel.fsdp import show_results_to_fsdp
from ._set_plan import DeclaredSet, SetPlan
from ._sharding.shard import refuse_shard
from ._tables.config import TableConfig, config_of, draw_seed, initialize
from ._tables.moves import TableModule
from ._tables.names import module_dict
from ._tables.sets import BoundSet, describe_set, remember
from ._tables.wrapped import DynamicWeight, WrappedWeight, as_weight, is_quantized

NAME = "EmbeddingBagCollection"

Tables: TypeAlias = Mapping[str, tuple[int, int] | TableConfig | Tensor | WrappedTable]


class Collection(TableModule):
    """What the pooled, the unpooled and the sharded collection share."""

    # The submodule that has a module for each table.
    _holder: ClassVar[str] = "embedding_bags"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        remember(self)

    def _table_modules(self) -> dict[str, Any]:
        return self._modules[self._holder]._modules

    def _tables_by_name(self) -> dict[str, Tensor]:
        modules = self._table_modules().items()
        tables = {name: own._parameters.get("weight") for name, own in modules}
        return {name: table for name, table in tables.items() if table is not None}

    def _bound_sets(self) -> list[tuple[BoundSet, list[Tensor]]]:
        raise NotImplementedError


class LocalCollection(Collection):
    """A collection on one device. It looks its tables up as table sets, if their settings allow."""

    _name: ClassVar[str]
    _kind: ClassVar[Any]

    def __init__(
        self,
        tables: Tables,
        features: Sequence[Feature],
        options: Mapping[str, Mapping[str, Any]],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`options` has the keywords of each table's module."""
        super().__init__()
        for table in tables.values():
            refuse_shard(self._name, table)
        given = {name: as_weight(table, name) for name, table in tables.items()}
        configs = {name: config_of(self._name, name, table) for name, table in given.items()}
        seed = 0 if all(isinstance(table, Tensor) for table in given.values()) else draw_seed()
        modules = {}
        for name, config in configs.items():
            shape, table = (config.rows, config.width), given[name]
            if is_new := not isinstance(table, Tensor):
                table = torch.empty(shape, device=device, dtype=config.dtype or dtype)
                initialize(table, config._initializer(), seed, name, config.padding_idx)
            own = self._kind(*shape, padding_idx=config.padding_idx, _weight=table, **options[name])
            if is_new:
                own._cuembed_declared = config._initializer(), name
            elif isinstance(table, nn.Parameter):
                own.weight = table
            modules[name] = own
        self.add_module(self._holder, module_dict(modules))
        indices = {name: index for index, name in enumerate(tables)}
        self._features = [feature.name for feature in features]
        self._keys = [feature.key for feature in features]
        # The index of each feature's table. Pickles hold it under this name.
        self._places = tuple(indices[feature.table] for feature in features)
        remember(self)

    def _look_up(self, features: Any, sets: Sequence[Any]) -> Any:
        """`sets` holds `DeclaredSet`s or `PlannedSet`s. If it is empty, the modules are called."""
        raise NotImplementedError

    def _as_sets(self, modules: list[Any]) -> list[DeclaredSet]:
        raise NotImplementedError

    # No subclass wraps this, since a compiled graph that breaks here pays for every Python frame.
    def forward(self, features: Any) -> Any:
        """Looks up every feature.

        Args:
            features: A `KeyedBags`, TorchRec's `KeyedJaggedTensor`, or anything with `keys()`,
                `values()`, and `offsets()` or `lengths()`. It may have other keys too, and any
                order.

        Raises:
            IndexError, ValueError: As for `embedding_bag`. A bad index is reported with its
                feature's index in the output, or if that is unpooled among those of its width.
        """
        if _private.is_transformed():
            raise NotImplementedError(
                f"{self._name} does not run under torch.func or forward-mode AD"
            )
        if not is_recorded():
            return self._eagerly(features)
        refuse_legacy_exporter(self._name)
        # The compiler can fuse nothing with a lookup, and its guards and wrappers take longer than
        # cutting the graph does.
        if _private.may_break_graph():
            return _uncompiled(self, features)
        return self._look_up(features, self._declared_sets())

    def _eagerly(self, features: Any) -> Any:
        attributes: Any = vars(self)
        modules, plan = self._modules[self._holder]._modules, attributes.get("_plan")
        if not isinstance(plan, SetPlan) or not plan.holds(modules, self.training):
            show_results_to_fsdp()
            earlier, sets = attributes.pop("_plan", None), self._declared_sets()
            if not sets or not self._may_keep_tables():
                return self._look_up(features, sets)
            plan = attributes["_plan"] = SetPlan(self, modules, sets, earlier)
        return self._look_up(features, plan.sets)

    def _may_keep_tables(self) -> bool:
        """Tensors that stand in for the parameters, as under functional_call, must not be kept."""
        modules = self._table_modules().values()
        return all(isinstance(own, self._kind) for own in modules) and all(
            (type(table) is nn.Parameter or isinstance(table, WrappedWeight)) and not table.is_meta
            for table in (own._parameters.get("weight") for own in modules)
        )

    def _declared_sets(self) -> list[DeclaredSet]:
        """None at all if a submodule has a setting that a table set lacks."""
        modules = list(self._table_modules().values())
        sparse, training = getattr(modules[0], "sparse", None), self.training
        for own in modules:
            if (
                type(own).forward is not self._kind.forward
                or own.max_norm is not None
                or own.scale_grad_by_freq
                or own.sparse != sparse
                or own.training != training
                or own._forward_hooks
                or own._forward_pre_hooks
                or own._backward_hooks
                or own._backward_pre_hooks
            ):
                return []
        sets = self._as_sets(modules)
        # A lookup admits ids only while it sorts them, and a set with a quantized table cannot.
        for tables in [own.tables for own in sets] if training else ():
            if any(map(is_quantized, tables)) and any(isinstance(t, DynamicWeight) for t in tables):
                return []
        return sets

    def _as_set(
        self, modules: list[Any], tables: Sequence[int], features: Sequence[int], modes: list[str]
    ) -> DeclaredSet:
        """The table set of the tables and the features of these numbers."""
        weights = [modules[table].weight for table in tables]
        padding = [modules[table].padding_idx for table in tables]
        for number, index in enumerate(padding):
            if index is not None:
                padding[number] = padding_row(self._name, index, weights[number])
        in_set = {table: number for number, table in enumerate(tables)}
        return DeclaredSet(
            self._name,
            weights,
            tuple([in_set[self._places[feature]] for feature in features]),
            [self._keys[feature] for feature in features],
            [self._features[feature] for feature in features],
            describe_set(modes, padding),
            modules[0].sparse,
            self.training,
        )

    def _bound_sets(self) -> list[tuple[BoundSet, list[Tensor]]]:
        if len(self._tables_by_name()) != len(self._table_modules()):
            return []
        return [(own.bind(), own.tables) for own in self._declared_sets()]

    def extra_repr(self) -> str:
        return f"features={self._features}"


_uncompiled = _private.disable_dynamo(LocalCollection._eagerly)


class EmbeddingBagCollection(LocalCollection):
    """Many tables behind named features, looked up together by a `cuembed.TableSet`.

    Table `name` is the parameter `embedding_bags.<name>.weight`, as in TorchRec. Every setting of
    that submodule is honoured. With one other than `mode` and `padding_idx`, such as `max_norm`,
    the features are looked up one by one.

    Args:
        tables: For each name, the `TableConfig` or the `(rows, width)` of a new table, or a tensor,
            or a cached, quantized or dynamic table of cuembed's, to use as it is.
        mode: `"sum"`, `"mean"` or `"max"`, for all features or as a dict by table or feature. A
            feature's entry comes before its table's. A name that both have stands for the table.
        features: The table of each key of a batch, in the order of the output: a dict, or a list of
            `(key, table)`. A key with several tables, as in `{"f": ["a", "b"]}`, gives the features
            `f@a` and `f@b`. By default each table is a feature of its own name.
        is_weighted: By default, weights from a batch's `weights_or_none()` multiply the rows. False
            ignores them, and True requires them.
        sparse: Gives sparse gradients.
        device, dtype: Those of the new tables. All tables share the device. If their types differ,
            the result is float32, or float64 if a table is.
    """

    _name, _kind = NAME, EmbeddingBag

    def __init__(
        self,
        tables: Tables,
        *,
        mode: str | Mapping[str, str],
        features: Features | None = None,
        is_weighted: bool | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        declared = read_features(NAME, tables, features)
        by_table, own_modes = read_modes(NAME, tables, declared, mode)
        for each in (*by_table.values(), *(own for own in own_modes if own is not None)):
            check_mode(NAME, each, bool(is_weighted), False, sparse)
        options = {name: {"mode": own, "sparse": sparse} for name, own in by_table.items()}
        super().__init__(tables, declared, options, device, dtype)
        self._own_modes = own_modes
        self._is_weighted = is_weighted

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks these.
        names = state["_features"]
        added = {"_keys": names, "_own_modes": [None] * len(names), "_is_weighted": None}
        super().__setstate__(added | state)

    if TYPE_CHECKING:

        def forward(self, features: Any) -> KeyedEmbeddings:
            """Pools every feature of a `KeyedBags` or a `KeyedJaggedTensor`."""

    def _as_sets(self, modules: list[Any]) -> list[DeclaredSet]:
        each = zip(self._own_modes, self._places, strict=True)
        modes = [own or modules[table].mode for own, table in each]
        return [self._as_set(modules, range(len(modules)), range(len(modes)), modes)]

    def _look_up(self, features: Any, sets: Sequence[Any]) -> KeyedEmbeddings:
        if not sets:
            outs = self._one_by_one(*read_batch(NAME, self._keys, features, self._is_weighted))
            return KeyedEmbeddings(self._features, [o.shape[1] for o in outs], torch.cat(outs, 1))
        keys, *bags = unpack(NAME, features, self._is_weighted)
        out = sets[0].look_up(keys, bags, None, features)
        return KeyedEmbeddings(self._features, sets[0].widths(), out)

    def _one_by_one(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None, is_partial: bool
    ) -> list[Tensor]:
        """Calls each feature's submodule. On a GPU it waits once, to cut the indices."""
        modules, count = list(self._table_modules().values()), len(self._places)
        batch = (len(offsets) - 1) // count
        cuts = offsets[torch.arange(count + 1, device=offsets.device) * batch].tolist()
        ends_well = cuts[-1] <= len(indices) if is_partial else cuts[-1] == len(indices)
        if cuts[0] != 0 or cuts != sorted(cuts) or not ends_well:
            raise ValueError(
                f"{NAME}: the features' offsets begin at {cuts[:-1]} and end at {cuts[-1]}, "
                f"expected them to run from 0 to the {len(indices)} indices without falling"
            )
        sizes = [end - start for start, end in pairwise([*cuts, len(indices)])]
        factors = [None] * len(sizes) if weights is None else weights.split(sizes)
        results = []
        each = zip(self._places, self._own_modes, indices.split(sizes), factors, strict=False)
        for f, (table, mode, own, factor) in enumerate(each):
            bag = modules[table]
            starts = offsets[f * batch : (f + 1) * batch + bool(bag.include_last_offset)] - cuts[f]
            options = {} if mode is None or mode == bag.mode else {"_mode": mode}
            results.append(bag(own, starts, factor, **options))
        return results
