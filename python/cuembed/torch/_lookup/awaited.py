"""Knows the dynamic tables with a lookup whose backward pass is still to come.

Lightning, like many a loop, calls `zero_grad` between forward and backward. If that unpinned the
lookup's rows, the next micro-batch could evict them before their update.
"""

import weakref

from .calls import TransposedLookup

# A `WeakSet` could not be read while another thread adds to it.
_live: "dict[weakref.ref[Awaited], None]" = {}


class Awaited:
    """Whatever keeps the lookup for backward keeps this too, until backward has run."""

    __slots__ = ("__weakref__", "tables")

    def __init__(self, transposed: TransposedLookup | None) -> None:
        self.tables = transposed.dynamic.values() if transposed else ()
        _live[weakref.ref(self, _live.pop)] = None


def awaited_tables() -> set[int]:
    """The `id` of each."""
    return {id(table) for known in list(_live) if (own := known()) for table in own.tables}
