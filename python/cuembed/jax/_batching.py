"""The lookup as a primitive, so that `vmap` joins its examples into one batch.

A `custom_vjp` alone would be mapped together with its backward pass, and `grad(vmap(f))` would then
make a whole gradient of the table for each example.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._types import Array
from . import _calls, _gradients
from ._arguments import Bags, Options, Tables

_PRIMITIVE = Primitive("cuembed_embedding_bag")


def look_up(table: Tables, bags: Bags, options: Options) -> Array:
    arrays, tree = jax.tree.flatten((table, bags))
    return _PRIMITIVE.bind(*arrays, tree=tree, options=options)


def _run(*arrays: Array, tree: Any, options: Options) -> Array:
    table, bags = tree.unflatten(arrays)
    return _calls.forward(table, bags, options)


def _result_type(*types: Any, **parameters: Any) -> Any:
    return jax.make_jaxpr(partial(_run, **parameters))(*types).out_avals[0]


def _differentiate(
    arrays: Sequence[Array], tangents: Sequence[Any], *, tree: Any, options: Options
) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> Array:
        replaced = dict(zip(moving, values, strict=True))
        inputs = tree.unflatten(replaced.get(i, array) for i, array in enumerate(arrays))
        return _gradients.look_up(options, *inputs)[0]

    return jax.jvp(of_moving, [arrays[i] for i in moving], [tangents[i] for i in moving])


def _map(
    arrays: Sequence[Array], axes: Sequence[int | None], *, tree: Any, options: Options
) -> tuple[Array, int]:
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    count = len(next(iter(mapped.values())))

    def look_up_one(own: dict[int, Array]) -> Array:
        inputs = (own.get(i, array) for i, array in enumerate(arrays))
        return _PRIMITIVE.bind(*inputs, tree=tree, options=options)

    table, bags = tree.unflatten(arrays)
    tables = len(jax.tree.leaves(table))
    # A set's batch is feature-major, so only its fixed, pooled bags can be joined by a transpose.
    can_join = options.layout is None or (bags.offsets is None and options.mode != "concat")
    if min(mapped) < tables or count == 0 or not can_join:
        return jax.lax.map(look_up_one, mapped), 0
    stacked = (
        mapped[i] if i in mapped else jnp.broadcast_to(arrays[i], (count, *arrays[i].shape))
        for i in range(tables, len(arrays))
    )
    table, bags = tree.unflatten([*arrays[:tables], *stacked])
    if options.layout is not None:
        return _look_up_in_set(table, bags, options), 0
    return (look_up if bags.offsets is None else _look_up_ragged)(table, bags, options), 0


def _look_up_in_set(tables: Tables, bags: Bags, options: Options) -> Array:
    """Gives each feature the bags of all examples."""
    assert options.layout is not None
    count, *leading, hotness = bags.indices.shape
    features = len(options.layout.features)
    batch = math.prod(leading) // features

    def join(array: Array) -> Array:
        by_feature = array.reshape(count, features, batch, hotness).swapaxes(0, 1)
        return by_feature.reshape(features, count * batch, hotness)

    out = look_up(tables, jax.tree.map(join, bags), options)
    return out.reshape(count, batch, out.shape[1])


def _look_up_ragged(table: Array, bags: Bags, options: Options) -> Array:
    """Lays the examples end to end. The gap after each one's bags is a bag that is dropped."""
    indices, offsets, weights = bags
    assert offsets is not None
    count, nnz = indices.shape
    if options.partial:
        positions = jnp.arange(nnz, dtype=offsets.dtype)
        covered = (offsets[:, :1] <= positions) & (positions < offsets[:, -1:])
        indices = jnp.where(covered, indices, 0)
        weights = None if weights is None else jnp.where(covered, weights, 0)
    starts = nnz * jnp.arange(count, dtype=offsets.dtype) + _check_offsets(offsets, nnz, options)
    cuts = jax.lax.cummax(offsets.clip(0, nnz), axis=1) + starts[:, None]
    # The last example gets such a bag too, so that all have as many.
    cuts = jnp.append(cuts, cuts[-1, -1])
    joined = Bags(indices.ravel(), cuts, None if weights is None else weights.ravel())
    out = look_up(table, joined, options._replace(partial=True))
    return out.reshape(*offsets.shape, table.shape[1])[:, :-1]


def _check_offsets(offsets: Array, nnz: int, options: Options) -> Array:
    """Reports the first example's bad offsets, which joining would hide, by a lookup of zeros.

    Returns a zero that the caller must use, or XLA would drop that lookup.
    """
    first, last = offsets[:, 0], offsets[:, -1]
    ends_are_bad = (first < 0) | (last > nnz) if options.partial else (first != 0) | (last != nnz)
    is_bad = ends_are_bad | (offsets[:, 1:] < offsets[:, :-1]).any(axis=1)
    probe = Bags(jnp.zeros(nnz, jnp.int32), offsets[is_bad.argmax()], None)
    return look_up(jnp.zeros((1, 1), jnp.float32), probe, options).sum().astype(offsets.dtype)


_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_result_type)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_PRIMITIVE] = _differentiate
batching.primitive_batchers[_PRIMITIVE] = _map
