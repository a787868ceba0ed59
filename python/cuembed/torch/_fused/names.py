"""Finds each table's stored state by the table's name."""

from collections.abc import Mapping
from typing import Any, TypeAlias

# Each table's name, by its position in the optimizer, or None if it has no name.
Names: TypeAlias = list[str | None]


def stored_names(tables: Mapping[Any, Mapping[str, object]], count: int) -> Names:
    """Reads the names in the `"tables"` of a state dict."""
    by_position = {int(position): next(iter(entry)) for position, entry in tables.items()}
    return [by_position.get(position) for position in range(count)]


def match(own: Names, stored: Names) -> list[int]:
    """Each table's position in `stored`. Tables whose names are not there keep their order."""
    positions = {name: i for i, name in enumerate(stored) if name is not None}
    by_name = [positions.pop(name, None) if name else None for name in own]
    others = iter(sorted(set(range(len(stored))) - set(by_name)))
    return [next(others) if position is None else position for position in by_name]
