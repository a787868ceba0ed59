"""What an array's type says of several devices."""

from collections.abc import Sequence
from typing import Any

import jax

from ..._types import Array


def refuse_split(arrays: Sequence[Array]) -> None:
    """XLA would silently gather a split array, which a user of explicit sharding does not want."""
    for kind in map(jax.typeof, arrays):
        if any(axis is not None for axis in kind.sharding.spec):
            raise ValueError(
                f"cuembed.jax: an array of type {kind} is split over an explicit mesh axis, but a "
                "lookup runs on one device: call it inside jax.shard_map, or replicate the array"
            )


def varying_axes(array: Array) -> frozenset[Any]:
    """Under `shard_map`, the mesh axes along which its values differ."""
    kind = jax.typeof(array)
    # JAX 0.10 moved this attribute.
    return frozenset(kind.manual_axis_type.varying if jax.__version_info__ >= (0, 10) else kind.vma)


def vary_alike(arrays: Sequence[Array | None], others: Sequence[Array | None]) -> list[Array]:
    """Marks `arrays` as varying wherever one of `others` does.

    JAX then sums the gradient of a replicated array over those axes, as for its own operations.
    """
    wanted = frozenset().union(*(varying_axes(other) for other in others if other is not None))
    return [None if array is None else vary(array, wanted) for array in arrays]


def vary(array: Array, wanted: frozenset[Any]) -> Array:
    """Marks `array` as varying along these mesh axes."""
    if not (axes := tuple(sorted(wanted - varying_axes(array), key=str))):
        return array
    if jax.__version_info__ >= (0, 8, 2):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)
