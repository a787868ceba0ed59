"""The `TableSet` of some parameters, made at the first call and again when they have moved."""

import copy
import itertools
import weakref
from collections.abc import Container, Iterable, Sequence
from functools import reduce
from itertools import repeat
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ... import _core
from ..._frameworks import FRAMEWORKS
from ..._table_set import TableSet
from ..._tables.dynamic import DynamicTable
from .attached import Attachment
from .wrapped import DynamicWeight, has_raw_ids, is_quantized, table_of, wrapped_among
from .wrapped.dynamic import MOST_ROWS
from .wrapped.traced import forget_rewrapped

_layout = attrgetter("shape", "dtype")


class Aliases:
    """Detached views of parameters, which keep their memory alive but not the parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # A cached table takes no new `data` while a view that was made directly from it is held.
        self.tables = [parameter.detach().detach() for parameter in parameters]
        self._memory_of = _wrapped_memory_of if wrapped_among(parameters) else _memory_of
        self._memory = self._memory_of(parameters)

    def still_are(self, parameters: Sequence[Tensor]) -> bool:
        """Whether the parameters have the same addresses, shapes and types as the aliases."""
        return self._memory == self._memory_of(parameters)


def describe_set(modes: Sequence[str], padding: Sequence[int | None]) -> str:
    """A table set's settings as the operators take them, whose schemas have no lists of strings.

    It reads "modes|padding|order", with a mode for each feature, an index or "None" for each table,
    and what `in_order` adds. Programs that were exported earlier have only the modes.
    """
    has_padding = any(index is not None for index in padding)
    return f"{' '.join(modes)}|{' '.join(map(str, padding)) if has_padding else ''}|"


def in_order(description: str, order: Sequence[int]) -> str:
    """Describes the same set, `reordered`."""
    return description + " ".join(map(str, order))


def read_description(description: str) -> tuple[list[Any], list[int | None], list[int]]:
    modes, padding, order, *_ = map(str.split, f"{description}||".split("|"))
    return modes, [None if own == "None" else int(own) for own in padding], list(map(int, order))


class BoundSet(Aliases):
    """A `TableSet` over the memory of some parameters. Ask `still_are` before a call reads rows."""

    def __init__(self, parameters: Sequence[Tensor], features: Sequence[int], modes: str) -> None:
        """`modes` is from `describe_set`."""
        super().__init__(parameters)
        self.features, self.modes = features, modes
        each, padding, _ = read_description(modes)
        self.is_pooled, tables = each[0] != "concat", self.tables
        self.dynamic = {
            i: own.table for i, own in enumerate(tables) if isinstance(own, DynamicWeight)
        }
        self.num_rows = [MOST_ROWS if has_raw_ids(own) else own.shape[0] for own in tables]
        quantized = sum(map(is_quantized, tables))
        # The bindings count a quantized table as float32, whatever its weight's type.
        dtypes = [table.dtype for table in tables]
        self.out_dtype = reduce(torch.promote_types, dtypes) if quantized else None
        # An unpooled lookup reads a padding row like any other, as in PyTorch.
        pairs = zip(padding, tables, strict=False)
        self._skipped = [own if self.is_pooled or has_raw_ids(t) else None for own, t in pairs]
        # The first looks a batch up, and the second sorts it for the gradient.
        self.for_lookups = self.bound = self._make(list(map(table_of, tables)), self._skipped)
        if quantized < len(tables) and (quantized or self._skipped != padding):
            self.bound = self._make(list(map(_sortable, tables)), padding)
        self._admitting = {tuple(self.dynamic): self.for_lookups}
        # For each key of a batch, its feature or -1.
        self.order: Sequence[int] = range(len(features))
        self._original: BoundSet | None = None

    def _make(self, tables: list[Any], padding: list[int | None]) -> _core.Tables:
        each = read_description(self.modes)[0]
        options: Any = {"features": self.features, "padding_idx": padding or None}
        bound = TableSet(tables, mode=each, **options)._bound
        bound.trust()
        return bound

    def admitting(self, indices: Sequence[int] | None) -> _core.Tables:
        """`for_lookups`, with the dynamic tables frozen that are not among these."""
        if (known := self._admitting.get(key := tuple(indices or ()))) is None:
            if self._original is not None:
                known = _core.reordered_set(FRAMEWORKS, self._original.admitting(key), self.order)
            else:
                tables = list(map(table_of, self.tables))
                for index in self.dynamic.keys() - set(key):
                    tables[index] = tables[index]._frozen()
                known = self._make(tables, self._skipped)
            self._admitting[key] = known
        return known

    def reordered(self, order: Sequence[int]) -> "BoundSet":
        """The same set and output, for batches with other keys or in another order."""
        result = copy.copy(self)
        result.bound = result.for_lookups = _core.reordered_set(FRAMEWORKS, self.bound, order)
        if self.for_lookups is not self.bound:
            result.for_lookups = _core.reordered_set(FRAMEWORKS, self.for_lookups, order)
        result.order, result._original = order, self
        result._admitting = {tuple(self.dynamic): result.for_lookups}
        return result

    def original(self) -> "BoundSet":
        return self._original or self

    def following(self, parameters: Sequence[Tensor]) -> "BoundSet":
        """This set or, if the parameters have moved since, the same over their new memory."""
        if self.still_are(parameters):
            return self
        moved = BoundSet(parameters, self.features, self.modes)
        return moved.reordered(self.order) if self._original else moved


def _sortable(weight: Tensor) -> Any:
    """A set with a quantized table has no gradient, so a float one of its shape stands in."""
    if not is_quantized(weight):
        return table_of(weight)
    if has_raw_ids(weight):
        return DynamicTable(weight.shape[1], dtype=weight.dtype, device=weight.device)._frozen()
    return weight.new_zeros(weight.shape[1]).expand(weight.shape)


class _KnownSets(Attachment):
    def __init__(self) -> None:
        self.by_features: dict[tuple[tuple[int, ...], str], BoundSet] = {}


def bind(parameters: Sequence[Tensor], features: Sequence[int] | BoundSet, modes: str) -> BoundSet:
    """The first parameter keeps the table set for later calls."""
    if isinstance(features, BoundSet):
        return features
    attributes = vars(parameters[0])
    if not isinstance(attributes.get("_cuembed_sets"), _KnownSets):
        attributes["_cuembed_sets"] = _KnownSets()
    known: dict[Any, BoundSet] = attributes["_cuembed_sets"].by_features
    key = tuple(features), modes
    if key not in known or not known[key].still_are(parameters):
        if order := read_description(modes)[2]:
            unordered = modes[: modes.rindex("|") + 1]
            known[key] = bind(parameters, features, unordered).reordered(order)
        else:
            known[key] = BoundSet(parameters, features, modes)
    return known[key]


def forget_moved_sets(parameters: Sequence[Tensor]) -> None:
    """Drops the table sets whose tables have moved, which would keep the old memory alive."""
    addresses = set(_addresses(parameters))
    for parameter in parameters:
        forget_rewrapped(parameter)
        if isinstance(known := vars(parameter).get("_cuembed_sets"), _KnownSets):
            known.by_features = {
                key: own
                for key, own in known.by_features.items()
                if addresses.issuperset(_addresses(own.tables))
            }


def forget_sets(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        forget_rewrapped(parameter)
        vars(parameter).pop("_cuembed_sets", None)


class Collection(Protocol):
    """A module that looks its tables up as table sets."""

    def _tables_by_name(self) -> dict[str, Tensor]: ...

    def _bound_sets(self) -> list[tuple[BoundSet, list[Tensor]]]:
        """The table sets that a training lookup would use now, each with its tables in order."""


_collections: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def remember(collection: Collection) -> None:
    _collections[next(_numbers)] = collection


def collections_of(parameters: Container[Tensor]) -> list[Collection]:
    """The live collections that hold any of these. An optimizer is given only the parameters."""
    return [
        collection
        for collection in list(_collections.values())
        if any(table in parameters for table in collection._tables_by_name().values())
    ]


def _memory_of(parameters: Sequence[Tensor]) -> object:
    if (layouts := _core.layouts_of(FRAMEWORKS, tuple(parameters))) is not None:
        return layouts
    return list(map(Tensor.data_ptr, parameters)), list(map(_layout, parameters))


def _wrapped_memory_of(parameters: Sequence[Tensor]) -> object:
    kinds = list(map(getattr, parameters, repeat("_kind"), repeat(None)))
    return kinds, _memory_of(inners(parameters))


def inners(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each wrapped weight's `_inner`, and each plain one itself."""
    return list(map(getattr, parameters, repeat("_inner"), parameters))


def _addresses(parameters: Sequence[Tensor]) -> Iterable[int]:
    return (own.data_ptr() for own in inners(parameters) if type(own) in (Tensor, nn.Parameter))
