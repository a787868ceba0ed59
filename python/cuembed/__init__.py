"""Embedding lookups and their gradients, for CUDA and the CPU, on any array with `__dlpack__`.

    out, t = cuembed.forward(table, indices, offsets, mode="mean", return_transpose=True)
    grad = cuembed.backward(grad_output, t, compressed=True)

Arrays are used where they lie, and results come in the caller's framework.
"""

from . import _core, _released_modules, init, optim
from ._arrow import from_arrow
from ._checkpoint import load, save
from ._checkpoint.loading import LoadReport
from ._ops.backward import backward, weights_grad
from ._ops.forward import forward
from ._ops.gemv import gemv
from ._ops.group_index import group_index_add, group_index_select
from ._ops.jagged import bag_ids, dense_to_jagged, jagged_to_dense
from ._ops.sparse_grad import SparseGrad
from ._ops.top_k import top_k
from ._ops.transpose import Transposed, transpose
from ._runtime import exit as _exit
from ._runtime import get_num_threads, set_num_threads, synchronize
from ._runtime.paths import get_include
from ._table_set import TableSet
from ._tables.cached import CachedTable
from ._tables.dynamic import DynamicTable
from ._tables.quantized import QuantizedTable, quantize

__version__: str = _core.version
_exit.watch()
_released_modules.register()

__all__ = [
    "CachedTable",
    "DynamicTable",
    "LoadReport",
    "QuantizedTable",
    "SparseGrad",
    "TableSet",
    "Transposed",
    "backward",
    "bag_ids",
    "dense_to_jagged",
    "forward",
    "from_arrow",
    "gemv",
    "get_include",
    "get_num_threads",
    "group_index_add",
    "group_index_select",
    "init",
    "jagged_to_dense",
    "load",
    "optim",
    "quantize",
    "save",
    "set_num_threads",
    "synchronize",
    "top_k",
    "transpose",
    "weights_grad",
]
