"""One click model's Adagrad step in three ways: Flax with Optax alone, our recipe, and by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import Array

import cuembed.jax
from cuembed.jax.flax import EmbeddingBagCollection

from .timing import Timer

SHAPES = {"user": (200_000, 32), "item": (200_000, 32)}
FEATURES = {"user": "user", "item": "item", "history": "item"}
BATCH, HISTORY = 256, 10
# Adagrad leaves a row without a gradient alone, so all three ways give the same tables.
DENSE = optax.adagrad(0.1, initial_accumulator_value=0.1, eps=0)
FUSED = cuembed.jax.optim.Adagrad(0.1, initial_accumulator_value=0.1, eps=0)
COMBINED = cuembed.jax.optim.Combined(FUSED, DENSE)

Ids = dict[str, Array]


class Head(linen.Module):
    @linen.compact
    def __call__(self, rows: Array) -> Array:
        logits = linen.Dense(1)(linen.relu(linen.Dense(32)(rows)))
        return optax.sigmoid_binary_cross_entropy(logits, 1.0).mean()


class WithEmbed(linen.Module):
    @linen.compact
    def __call__(self, ids: Ids) -> Array:
        tables = {name: linen.Embed(*shape, name=name) for name, shape in SHAPES.items()}
        rows = [tables[table](ids[name]).mean(axis=1) for name, table in FEATURES.items()]
        return Head(name="head")(jnp.hstack(rows))


class WithCollection(linen.Module):
    @linen.compact
    def __call__(self, ids: Ids) -> Array:
        rows = EmbeddingBagCollection(SHAPES, "mean", FEATURES, name="bags")(ids)
        return Head(name="head")(jnp.hstack(list(rows.values())))


def optax_step(params: Any, state: Any, ids: Ids) -> tuple[Any, Any]:
    grads = jax.grad(lambda own: WithEmbed().apply({"params": own}, ids))(params)
    updates, state = DENSE.update(grads, state)
    return optax.apply_updates(params, updates), state


def recipe_step(params: Any, state: Any, ids: Ids) -> tuple[Any, Any]:
    differentiate = cuembed.jax.value_and_grad(
        lambda own: WithCollection().apply({"params": own}, ids)
    )
    return COMBINED.step(params, state, differentiate(params)[1])


def hand_step(params: Any, state: Any, ids: Ids) -> tuple[Any, Any]:
    """Each table has its own lookup and update, with its features' bags in one batch."""
    lookup = partial(cuembed.jax.embedding_bag, mode="mean", return_transpose=True)
    users, user_t = lookup(params["user"], ids["user"])
    indices = jnp.concatenate([ids["item"].ravel(), ids["history"].ravel()])
    offsets = np.concatenate([np.arange(BATCH), BATCH + HISTORY * np.arange(BATCH + 1)])
    items, item_t = lookup(params["item"], indices, offsets)

    def loss(head: Any, users: Array, items: Array) -> Any:
        return Head().apply({"params": head}, jnp.hstack([users, items[:BATCH], items[BATCH:]]))

    grads = jax.grad(loss, (0, 1, 2))(params["head"], users, items)
    updates, head_state = DENSE.update(grads[0], state["head"])
    user, user_state = FUSED.step(params["user"], state["user"], grads[1], user_t)
    item, item_state = FUSED.step(params["item"], state["item"], grads[2], item_t)
    return (
        {"head": optax.apply_updates(params["head"], updates), "user": user, "item": item},
        {"head": head_state, "user": user_state, "item": item_state},
    )


def starts(ids: Ids) -> dict[str, tuple[Callable[..., Any], Any, Any]]:
    """Each way's step, parameters and state. The parameters have the same values."""
    ours = WithCollection().init(jax.random.key(0), ids)["params"]
    tables, head = ours["bags"]["table_set"].tables, ours["head"]
    plain = {"head": head} | {name: {"embedding": table} for name, table in tables.items()}
    by_hand = {"head": DENSE.init(head)} | {name: FUSED.init(own) for name, own in tables.items()}
    return {
        "Optax alone": (optax_step, plain, DENSE.init(plain)),
        "the recipe": (recipe_step, ours, COMBINED.init(ours)),
        "by hand": (hand_step, {"head": head, **tables}, by_hand),
    }


def measure(timer: Timer) -> dict[str, float]:
    """Microseconds a step, in a loop that waits only at its end, once the results have agreed."""
    rng = np.random.default_rng(0)
    ids = {
        name: jnp.array(rng.integers(0, SHAPES[table][0], (BATCH, HISTORY if name != table else 1)))
        for name, table in FEATURES.items()
    }
    times, changes = {}, []
    for name, (step, *start) in starts(ids).items():
        compiled = jax.jit(step, donate_argnums=(0, 1))
        carried = list(compiled(*jax.tree.map(jnp.copy, start), ids))
        moved = jax.tree.map(np.subtract, carried[0], start[0])
        # The trees differ in their keys, but each shape and norm tells a parameter apart.
        changes.append(sorted(jax.tree.leaves(moved), key=lambda x: (x.shape, np.abs(x).sum())))
        for found, expected in zip(changes[-1], changes[0], strict=True):
            np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
        count = 3 if step is optax_step else 100

        def run(step: Any = compiled, carried: Any = carried, count: int = count) -> None:
            for _ in range(count):
                carried[:] = step(*carried, ids)
            jax.block_until_ready(carried)

        times[name] = timer.wall_clock(run) / count
    return times
