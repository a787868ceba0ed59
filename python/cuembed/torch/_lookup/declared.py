"""Reads the features and the modes that a collection is declared with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._tables.names import check_names

Features: TypeAlias = Mapping[str, str | Sequence[str]] | Sequence[tuple[str, str]]


class Feature(NamedTuple):
    # That of its result.
    name: str
    # Where a batch has its bags.
    key: str
    table: str


def read_features(
    caller: str, tables: Mapping[str, object], features: Features | None
) -> list[Feature]:
    if not isinstance(tables, Mapping):
        raise TypeError(f"{caller}: tables has type {type(tables).__name__}, expected a dict")
    check_names(caller, tables)
    pairs = [(name, name) for name in tables] if features is None else _pairs(caller, features)
    if not pairs:
        raise ValueError(f"{caller}: there are no features, expected 1 or more")
    for key, table in pairs:
        if not isinstance(table, str) or table not in tables:
            raise ValueError(f"{caller}: feature {key!r} names {table!r}, which is not a table")
    uses = Counter(key for key, _ in pairs)
    found = [Feature(key if uses[key] == 1 else f"{key}@{own}", key, own) for key, own in pairs]
    name, count = Counter(feature.name for feature in found).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{caller}: there are {count} features named {name!r}")
    return found


def _pairs(caller: str, features: Features) -> list[tuple[str, str]]:
    if isinstance(features, Mapping):
        pairs: list[Any] = []
        for key, own in features.items():
            tables = own if isinstance(own, list | tuple) else [own]
            if not tables:
                raise ValueError(f"{caller}: feature {key!r} names no table")
            pairs += [(key, table) for table in tables]
        return pairs
    is_list = isinstance(features, list | tuple)
    if not is_list or not all(isinstance(own, list | tuple) and len(own) == 2 for own in features):
        raise TypeError(f"{caller}: features must be a dict by name, or a list of (key, table)")
    return [(key, table) for key, table in features]


def read_modes(
    caller: str,
    tables: Mapping[str, object],
    features: Sequence[Feature],
    mode: str | Mapping[str, str],
) -> tuple[dict[str, str], list[str | None]]:
    """The mode of each table, and of each feature that does not follow its table."""
    if not isinstance(mode, Mapping):
        return dict.fromkeys(tables, mode), [None] * len(features)
    known = {*tables, *(name for feature in features for name in feature[:2])}
    if unknown := [name for name in mode if name not in known]:
        raise ValueError(f"{caller}: mode names {unknown[0]!r}, which is no table or feature")
    by_table = {name: mode[name] for name in tables if name in mode}
    # A name that a table has too stands for the table.
    by_feature = {name: own for name, own in mode.items() if name not in tables}
    own_modes = [by_feature.get(name, by_feature.get(key)) for name, key, _ in features]
    for feature, own in zip(features, own_modes, strict=True):
        if own is None and feature.table not in mode:
            raise ValueError(
                f"{caller}: mode names neither feature {feature.name!r} nor its table "
                f"{feature.table!r}"
            )
        if own is not None:
            by_table.setdefault(feature.table, own)
    return dict.fromkeys(tables, "sum") | by_table, own_modes
