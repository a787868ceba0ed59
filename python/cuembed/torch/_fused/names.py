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
    # The optimizers of a `Combined` may each have a table of the same name.
    positions: dict[str | None, list[int]] = {}
    for position, name in enumerate(stored):
        positions.setdefault(name, []).append(position)
    by_name = [positions[name].pop(0) if name and positions.get(name) else None for name in own]
    others = iter(sorted(set(range(len(stored))) - set(by_name)))
    return [next(others) if position is None else position for position in by_name]
