"""A program that spreads lookups over two CPU devices, which JAX must be told of as it starts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cuembed.jax import TableSet, embedding_bag, optim, value_and_grad

jax.config.update("jax_num_cpu_devices", 2)
mesh = Mesh(np.array(jax.devices()), ("x",))
table = jnp.arange(24.0).reshape(6, 4)
indices = jnp.array([[0, 1], [1, 5], [2, 2], [5, 3]])
weights = jnp.arange(8.0).reshape(4, 2)


def ours(table, indices, weights):
    return embedding_bag(table, indices, mode="sum", weights=weights)


def plain(table, indices, weights):
    return (table[indices] * weights[..., None]).sum(axis=1)


def results(look_up, *arrays):
    run = jax.value_and_grad(lambda *given: jnp.sum(look_up(*given) ** 2), argnums=(0, 2))
    return jax.jit(run)(*arrays)


def assert_same(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


expected = results(plain, table, indices, weights)
by_bag, by_column = (P(), P("x"), P("x")), (P(None, "x"), P(), P())
for inputs, output in ((by_bag, P("x")), (by_column, P(None, "x"))):
    shardings = tuple(NamedSharding(mesh, spec) for spec in inputs)
    assert_same(results(ours, *jax.device_put((table, indices, weights), shardings)), expected)
    shared_out = jax.shard_map(ours, mesh=mesh, in_specs=inputs, out_specs=output)
    assert_same(results(shared_out, table, indices, weights), expected)


@partial(jax.shard_map, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))
def train_columns(table):
    optimizer = optim.SGD(0.5)
    out, t = embedding_bag(table, indices, mode="sum", weights=weights, return_transpose=True)
    return optimizer.step(table, optimizer.init(table), 2 * out, t)[0]


assert_same(jax.jit(train_columns)(table), table - 0.5 * expected[1][0])


@partial(jax.shard_map, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))
def train_set(table):
    tables, optimizer = TableSet([table], mode="sum"), optim.SGD(0.5)
    _, grad = value_and_grad(lambda own: jnp.sum(own.forward(indices, weights=weights) ** 2))(
        tables
    )
    return optimizer.step(tables, optimizer.init(tables), grad.grad_output, grad.t)[0].tables["0"]


assert_same(jax.jit(train_set)(table), table - 0.5 * expected[1][0])

explicit = Mesh(mesh.devices, ("x",), axis_types=(AxisType.Explicit,))
arrays = jax.device_put(
    (table, indices, weights), tuple(NamedSharding(explicit, s) for s in by_bag)
)
with np.testing.assert_raises_regex(ValueError, r"int32\[4@x,2\] is split .* jax.shard_map"):
    ours(*arrays)
shared_out = jax.shard_map(ours, mesh=explicit, in_specs=by_bag, out_specs=P("x"))
assert_same(jax.jit(shared_out)(*arrays), plain(table, indices, weights))
print("agreed")
