"""Pickles name the module that a class or function was in when they were written."""

import sys
from typing import Any

from ._optim import rules

_MOVED = {
    "_backward": "_ops.backward",
    "_cached": "_tables.cached",
    "_forward": "_ops.forward",
    "_gemv": "_ops.gemv",
    "_group_index": "_ops.group_index",
    "_jagged": "_ops.jagged",
    "_optimizer": "_optim.optimizer",
    "_paths": "_runtime.paths",
    "_quantized": "_tables.quantized",
    "_rules": "_released_modules",
    "_sparse_grad": "_ops.sparse_grad",
    "_transpose": "_ops.transpose",
}


class Rule:
    """A released JAX optimizer holds a rule that has a third field, the names of its state."""

    def __new__(cls, name: str, numbers: list[float], _: object) -> Any:
        return rules.Rule(name, tuple(numbers))


def register() -> None:
    for released, current in _MOVED.items():
        sys.modules[f"cuembed.{released}"] = sys.modules[f"cuembed.{current}"]
