from .. import _core
from .._arguments import dtype_name, stream_handle
from .._frameworks import FRAMEWORKS
from .._tables.quantized import QuantizedTable
from .._types import Array, ArrayLike, DType, Stream, SupportsDLPack


def gemv(
    matrix: SupportsDLPack | QuantizedTable,
    vector: ArrayLike,
    *,
    out: SupportsDLPack | None = None,
    out_dtype: DType | None = None,
    stream: Stream | None = None,
) -> Array:
    """`matrix @ vector`, summed in float32 (float64 for such a matrix) and rounded once.

    Args:
        matrix: `[N, K]` of float32, float16, bfloat16 or float64. It is never copied, so either its
            rows or, as in a transposed view, its columns must be contiguous. Or a `QuantizedTable`,
            whose type counts as float32.
        vector: `[K]`, of any float type. It is not rounded to a 16-bit matrix's.
        out: An array to write the result to.
        out_dtype: The result's type when there is no `out`; by default the matrix's.
        stream: The CUDA stream to work on; by default the framework's current one.

    Returns:
        `[N]`, in the matrix's framework and on its device.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
    """
    if isinstance(matrix, QuantizedTable) and matrix.ids is not None:
        raise TypeError("gemv: matrix has raw ids, and so no numbered rows to score; use top_k")
    dtype, handle = dtype_name(out_dtype), stream_handle(stream)
    rows = matrix._bound if isinstance(matrix, QuantizedTable) else matrix
    return _core.gemv(FRAMEWORKS, rows, vector, out, dtype, handle)
