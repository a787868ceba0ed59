"""Quantizes the tables of a model in place."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._tables.cached import CachedTable
from .._tables.quantized import Quantization, QuantizedTable, quantize
from . import _torchrec
from ._collection import Collection, LocalCollection
from ._convert import convert, named_modules, warn_left, why_not_converted
from ._tables.sets import forget_sets
from ._tables.wrapped import CachedWeight, DynamicWeight, QuantizedWeight, is_quantized, table_of
from ._tables.wrapped.cached import CachedQuantizedWeight

_Model = TypeVar("_Model", bound=nn.Module)
_NAME = "quantize_tables"


class _Table(NamedTuple):
    """It does not hold the weight, which must be freed as soon as its modules let go of it."""

    label: str
    modules: list[Any]
    # What a dict of formats may call it: first its own names, and then its collections'.
    names: list[str]
    collections: list[str]


def quantize_tables(
    model: _Model, format: Quantization | Mapping[str, Quantization | None]
) -> _Model:
    """Quantizes the tables of a model's embedding modules and collections, in place.

    It converts PyTorch's and TorchRec's modules as `convert` does, and leaves the same ones with a
    warning. Each float table is released before the next is packed. Modules that shared a table
    share the quantized one, and any other layer that is tied to it keeps the float one. Lookups
    give the type that they gave before.

    Args:
        model: Any module.
        format: One of `cuembed.quantize`'s for all tables, or a dict. Its keys are the names of
            modules or collections in the model, of weights in its state dict, or of tables in their
            collections. A table's own entry comes before its collection's. A table that has no
            entry, or None, stays as it is.

    Returns:
        `model`.

    Raises:
        ValueError: A name or a format is unknown, or a table cannot be packed, as with NaN in it.
            No table has then been changed.
    """
    modules = named_modules(_NAME, model)
    tables = _tables_of(model)
    if not isinstance(format, Mapping):
        QuantizedTable.row_bytes(1, format)
        _warn_of_sharded(modules)
    chosen = [pair for pair in _with_formats(tables, format) if _is_to_be_packed(*pair, format)]
    _convert_holders(modules, {own for table, _ in chosen for own in table.modules})
    forget_sets(model.parameters())
    for table, own_format in chosen:
        _replace(table, own_format)
    return model


def _tables_of(model: nn.Module) -> list[_Table]:
    """A table that several modules share, or that stands in several places, comes once."""
    paths = dict(model.named_modules(remove_duplicate=False))
    in_collections: dict[nn.Module, list[tuple[str, str]]] = {}
    for path, module in paths.items():
        for name, own in _modules_in(module).items():
            in_collections.setdefault(own, []).append((name, path))
    tables: dict[int, _Table] = {}
    for path, module in paths.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            weight = None if why_not_converted(module) else module._parameters.get("weight")
            key = id(module if weight is None else weight)
            table = tables.setdefault(key, _Table(path or "the model", [], [], []))
            if module not in table.modules:
                table.modules.append(module)
            # torch.compile wraps a module under this name.
            own_path = ".".join(part for part in path.split(".") if part != "_orig_mod")
            table.names.extend([own_path, f"{own_path}.weight".lstrip(".")])
            for name, collection in in_collections.get(module, ()):
                table.names.append(name)
                table.collections.append(collection.replace("_orig_mod.", ""))
    return list(tables.values())


def _modules_in(module: nn.Module) -> Mapping[str, nn.Module]:
    """The modules of a collection's tables, by name."""
    if isinstance(module, LocalCollection):
        return module._table_modules()
    return _torchrec.tables_of(module) if isinstance(module, tuple(_torchrec.mixins())) else {}


def _with_formats(tables: list[_Table], format: Any) -> Iterator[tuple[_Table, Any]]:
    if not isinstance(format, Mapping):
        yield from ((table, format) for table in tables)
        return
    known = {name for table in tables for name in (*table.names, *table.collections)}
    for name, own in format.items():
        if name not in known:
            raise ValueError(
                f"{_NAME}: format names {name!r}, which is no embedding module, table or unsharded "
                "collection of the model"
            )
        if own is not None:
            QuantizedTable.row_bytes(1, own)
    for table in tables:
        names = format.keys() & table.names or format.keys() & table.collections
        if len(formats := {format[name] for name in names}) > 1:
            raise ValueError(f"{_NAME}: {sorted(names)} are one table, but have different formats")
        if formats - {None}:
            yield table, formats.pop()


def _is_to_be_packed(table: _Table, format: Any, asked: object) -> bool:
    """Raises for whatever would stop the packing, before any float table has been given up."""
    module = table.modules[0]
    reason = why_not_converted(module)
    if not reason and module._parameters.get("weight") is None:
        reason = "its weight is computed, as by a parametrization"
    if reason and isinstance(asked, Mapping):
        raise ValueError(f"{_NAME}: {table.label} cannot be quantized, since {reason}")
    if reason:
        warn_left(_NAME, table.label, module, reason)
        return False
    if is_quantized(weight := module.weight):
        if weight._format != format:
            raise ValueError(
                f"{_NAME}: {table.label} is {weight._format} already; quantize the float table to "
                f"{format}, so that it is rounded only once"
            )
        return False
    if any(own.max_norm is not None for own in table.modules):
        raise ValueError(
            f"{_NAME}: {table.label} has max_norm, which writes to its rows; shorten them with "
            "weight.detach().renorm_(norm_type, 0, max_norm), and set max_norm to None"
        )
    try:
        _check_rows(_float_rows(weight), format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{_NAME}: in {table.label}, {error}") from None
    return True


def _float_rows(weight: Any) -> Any:
    if isinstance(weight, DynamicWeight):
        return weight.table
    return weight._on_host()._plain() if isinstance(weight, CachedWeight) else weight.detach()


def _check_rows(rows: Any, format: Any) -> None:
    """Every row can be packed if one with the table's extremes can. Trying that takes no memory."""
    if isinstance(rows, Tensor):
        if rows.is_meta or rows.numel() == 0:
            return
        with suppress(ValueError):
            quantize(torch.stack([rows.amin(), rows.amax()]).unsqueeze(0), format)
            return
    quantize(rows, format)


def _convert_holders(modules: list[tuple[str, nn.Module]], chosen: set[nn.Module]) -> None:
    for _, module in modules:
        is_theirs = not isinstance(module, LocalCollection)
        if module in chosen or (is_theirs and not chosen.isdisjoint(_modules_in(module).values())):
            convert(module)


def _warn_of_sharded(modules: list[tuple[str, nn.Module]]) -> None:
    for name, module in modules:
        is_sharded = isinstance(module, Collection) and not isinstance(module, LocalCollection)
        if is_sharded or _torchrec.has_own_kernels(module):
            warn_left(_NAME, name, module, "it is sharded, or has kernels of its own")


def _replace(table: _Table, format: Any) -> None:
    packed = nn.Parameter(_packed(table.modules[0].weight, format), requires_grad=False)
    for module in table.modules:
        module.weight = packed


def _packed(weight: Any, format: Any) -> Tensor:
    if weight.is_meta:
        rows, width = weight.shape
        empty = weight.new_empty(rows, QuantizedTable.row_bytes(width, format), dtype=torch.uint8)
        return QuantizedWeight.of_rows(empty, format, width, weight.dtype)
    packed = quantize(_float_rows(weight), format)
    if isinstance(cache := table_of(weight), CachedTable):
        cached = CachedTable(packed, cache.cache_rows, cache.device)
        return CachedQuantizedWeight(cached, weight.dtype)
    return QuantizedWeight.of(packed, weight.dtype)
