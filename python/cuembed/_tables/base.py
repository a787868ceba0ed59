from typing import Any


class WrappedTable:
    """The base of every kind of table that is not a plain array.

    The bindings take its `_bound` wherever they take an array: see bindings/tables/table.hpp.
    """

    __slots__ = ()

    _bound: Any


def bound_or_itself(table: object) -> object:
    return table._bound if isinstance(table, WrappedTable) else table
