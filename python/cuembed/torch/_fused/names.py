"""Finds each table's stored state by the table's name."""

from collections.abc import Mapping
from typing import Any, TypeAlias

# By position. A table may have none.
Names: TypeAlias = list[str | None]


def stored_names(tables: Mapping[Any, Mapping[str, object]], count: int) -> Names:
    """From the `"tables"` of a state dict."""
    by_position = {int(position): next(iter(entry)) for position, entry in tables.items()}
    return [by_position.get(position) for position in range(count)]


def match(own: Names, stored: Names) -> list[int]:
    """The stored position of each own table. Those whose name is not stored keep their order."""
    positions = {name: i for i, name in enumerate(stored) if name is not None}
    by_name = [positions.pop(name, None) if name else None for name in own]
    others = iter(sorted(set(range(len(stored))) - set(by_name)))
    return [next(others) if position is None else position for position in by_name]
