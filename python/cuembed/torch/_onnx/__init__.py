"""Lookups in PyTorch's own operations, which `torch.onnx.export` turns into standard operators.

ONNX cannot raise an error, but a runtime fails on a Gather that is out of range. So a bad index
or offset is made into one, and never gives another row or bag.
"""

import torch

from .. import _private


def is_exporting_to_onnx() -> bool:
    # The first test keeps torch.compile away from the second, which imports torch.onnx.
    is_stored = _private.is_exporting() or torch.jit.is_tracing()
    return bool(is_stored and torch.onnx.is_in_onnx_export())


def refuse_legacy_exporter(subject: str) -> None:
    """For what reads sizes from a batch, which a trace would fix at those of its example."""
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            f"{subject} cannot be exported by torch.onnx.export(dynamo=False); pass dynamo=True"
        )
