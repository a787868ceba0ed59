"""Pickles name the module that a class or function was in when they were written."""

import sys

_MOVED = {
    "_backward": "_ops.backward",
    "_cached": "_tables.cached",
    "_forward": "_ops.forward",
    "_gemv": "_ops.gemv",
    "_group_index": "_ops.group_index",
    "_jagged": "_ops.jagged",
    "_quantized": "_tables.quantized",
    "_sparse_grad": "_ops.sparse_grad",
    "_transpose": "_ops.transpose",
}


def register() -> None:
    for released, current in _MOVED.items():
        sys.modules[f"cuembed.{released}"] = sys.modules[f"cuembed.{current}"]
