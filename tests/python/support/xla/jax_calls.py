"""Batches as `cuembed.jax` takes them."""

import re
from contextlib import contextmanager

import jax
import pytest

import cuembed
from cuembed.jax import embedding_bag

from ..ops.batches import VARIANTS

JAX_VARIANTS = [variant for variant in VARIANTS if not variant.startswith("coo")]


def arrays_of(target, batch):
    """The indices, the offsets and the weights."""
    bags = batch.on(target)
    return bags["indices"], bags["offsets"], bags["weights"]


def lookup_for(batch, **options):
    """A function of the table and of `arrays_of`, with the batch's options."""
    options |= {"mode": batch.mode, "padding_idx": batch.padding_idx, "partial": batch.partial}

    def look_up(table, indices, offsets, weights):
        return embedding_bag(table, indices, offsets, weights=weights, **options)

    return look_up


def with_gradients(look_up):
    """Adds the argument `grad_output`, and the gradients of the table and the weights."""

    def run(table, indices, offsets, weights, grad_output):
        out, pull_back = jax.vjp(lambda t, w: look_up(t, indices, offsets, w), table, weights)
        return out, *pull_back(grad_output)

    return run


def custom_calls(function, *arguments):
    """The names of our calls in the compiled program."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    pieces = text.split('custom_call_target="cuembed_')[1:]
    return sorted(piece.partition('"')[0] for piece in pieces)


@contextmanager
def reported(match):
    """The lookups inside, which the caller waits for, meet bad input."""
    with pytest.raises((jax.errors.JaxRuntimeError, IndexError, ValueError), match=match):
        yield
        cuembed.synchronize()


def copies(compiled, *shapes):
    """Those of the shapes of which the program copies an array."""
    text = compiled.as_text()
    return [s for s in shapes if re.search(rf"\[{','.join(map(str, s))}\]\S* copy\(", text)]
