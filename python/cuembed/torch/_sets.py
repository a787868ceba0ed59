"""The `TableSet` of some parameters, made at the first call and again when they have moved."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .._table_set import TableSet
from ._attached import Attachment
from ._cached import caches_of, table_of

_layout = attrgetter("shape", "dtype")


class Aliases:
    """The memory that parameters have now. It does not keep the parameters themselves alive."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.tables = [parameter.detach() for parameter in parameters]
        self._places = _places_of(parameters)

    def still_are(self, parameters: Sequence[Tensor]) -> bool:
        return self._places == _places_of(parameters)


class BoundSet(Aliases):
    def __init__(self, parameters: Sequence[Tensor], features: Sequence[int], modes: str) -> None:
        super().__init__(parameters)
        each: Any = modes.split()
        self.set = TableSet(list(map(table_of, self.tables)), mode=each, features=features)


class _KnownSets(Attachment):
    def __init__(self) -> None:
        self.by_features: dict[tuple[tuple[int, ...], str], BoundSet] = {}


def bind(parameters: Sequence[Tensor], features: Sequence[int], modes: str) -> BoundSet:
    attributes = vars(parameters[0])
    if not isinstance(attributes.get("_cuembed_sets"), _KnownSets):
        attributes["_cuembed_sets"] = _KnownSets()
    known: dict[Any, BoundSet] = attributes["_cuembed_sets"].by_features
    key = tuple(features), modes
    if key not in known or not known[key].still_are(parameters):
        known[key] = BoundSet(parameters, features, modes)
    return known[key]


class ModuleOfSets(nn.Module):
    """Lets go of its tables' sets when `.to()` moves them, since a set holds the old memory."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        before = [(table, table.data_ptr()) for table in self.parameters()]
        super()._apply(fn, recurse)
        if any(table.data_ptr() != address for table, address in before):
            for table, _ in before:
                vars(table).pop("_cuembed_sets", None)
        return self


def _places_of(parameters: Sequence[Tensor]) -> tuple[list[int], list[object]]:
    addresses = list(map(Tensor.data_ptr, parameters))
    if 0 in addresses:
        # A cached table has no memory to tell it by.
        addresses += map(id, caches_of(parameters))
    return addresses, list(map(_layout, parameters))
