"""The operations, and the `Transposed` and `SparseGrad` that they give."""
