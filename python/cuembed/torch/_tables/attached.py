"""The base of the objects that this package keeps as attributes of a parameter or a module."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any


class Attachment:
    """Belongs to one object in one process, so it is not copied or pickled with that."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy gets an empty OrderedDict, which torch.load accepts even with `weights_only`.
        return OrderedDict, ()


def when_table_leaves(module: object, callback: Callable[[Any], None]) -> object:
    """Calls back when the module is freed, or its table moved or replaced. Keep what it returns."""
    attributes = vars(module)
    if not isinstance(attributes.get("_cuembed_token"), Attachment):
        attributes["_cuembed_token"] = Attachment()
    return weakref.ref(attributes["_cuembed_token"], callback)


def announce_table_leaves(module: object) -> None:
    vars(module).pop("_cuembed_token", None)


class Changes:
    """Counts the changes, in any model, of a bag's settings, a table's hooks or its optimizer.

    They are rare, so what depends on them compares this one number and not every table.
    """

    count = 0
