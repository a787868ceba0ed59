"""Reads the arguments that `cuembed.TableSet` and `cuembed.jax.TableSet` are made from."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

from .._types import Array


class SetArguments(NamedTuple):
    tables: dict[str, Array]
    # Each feature's table, by its index, and its mode.
    features: list[tuple[int, Any]]
    # Each table's own padding index. It is empty if none were given.
    padding: list[int | None]


def read_set(tables: object, mode: object, features: Any, padding_idx: object) -> SetArguments:
    named = _by_name(tables)
    numbers = _table_numbers(features, list(named))
    pairs = list(zip(numbers, _feature_modes(mode, len(numbers)), strict=True))
    return SetArguments(named, pairs, _padding_indices(padding_idx, list(named)))


def _by_name(tables: object) -> dict[str, Array]:
    if isinstance(tables, Mapping):
        named = dict(tables)
    elif isinstance(tables, Sequence):
        named = {str(i): table for i, table in enumerate(tables)}
    else:
        raise TypeError(
            f"TableSet: tables has type {type(tables).__name__}, expected a list or a dict"
        )
    if not named:
        raise ValueError("TableSet: tables is empty, expected 1 or more")
    for name in named:
        if not isinstance(name, str):
            raise TypeError(f"TableSet: a table is named {name!r}, expected a string")
    return named


def _feature_modes(mode: Any, count: int) -> list[Any]:
    is_each = isinstance(mode, Sequence) and not isinstance(mode, str)
    modes = list(mode) if is_each else [mode] * count
    if len(modes) != count:
        raise ValueError(
            f"TableSet: mode has {len(modes)} entries, expected one for each of the {count} "
            "features"
        )
    return modes


def _padding_indices(given: object, names: list[str]) -> list[int | None]:
    subject = "TableSet: padding_idx"
    if given is None:
        return []
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"{subject} names {unknown[0]!r}, which is not a table")
        given = [given.get(name) for name in names]
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(
            f"{subject} has type {type(given).__name__}, expected a list or a dict by table; one "
            "index for all tables is an argument of forward"
        )
    if len(given) != len(names):
        raise ValueError(
            f"{subject} has {len(given)} entries, expected one for each of the {len(names)} tables"
        )
    for name, index in zip(names, given, strict=True):
        if isinstance(index, bool) or not isinstance(index, SupportsIndex | None):
            raise TypeError(f"{subject} is {index!r} for table {name!r}, expected an integer")
        if index is not None and not -(2**63) <= operator.index(index) < 2**63:
            raise ValueError(f"{subject} is {index} for table {name!r}, which is not an int64")
    return [None if index is None else operator.index(index) for index in given]


def _table_numbers(features: Iterable[SupportsIndex | str] | None, names: list[str]) -> list[int]:
    if features is None:
        return list(range(len(names)))
    if isinstance(features, str | Mapping | set) or not isinstance(features, Iterable):
        raise TypeError(f"TableSet: features has type {type(features).__name__}, expected a list")
    by_name = {name: number for number, name in enumerate(names)}
    numbers: list[int] = []
    for table in features:
        subject = f"TableSet: feature {len(numbers)} names table {table!r}"
        if isinstance(table, bool) or not isinstance(table, str | SupportsIndex):
            raise TypeError(f"{subject}, expected an integer or a name")
        number = by_name.get(table, -1) if isinstance(table, str) else operator.index(table)
        if not 0 <= number < len(names):
            raise ValueError(f"{subject}, which is not among the {len(names)} tables")
        numbers.append(number)
    return numbers
