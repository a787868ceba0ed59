"""Gradients that several backward passes add up: their value, and the memory that they hold."""

import pytest
import torch
from support.pytorch.torch_models import FEATURES, TABLES, Separate, bags
from torch.testing import assert_close

import cuembed
from cuembed.torch import EmbeddingBag, EmbeddingBagCollection, KeyedBags, optim
from cuembed.torch._grad.queue import terms_of

BATCH, WIDTH = 2048, 64
KEYS = ["tag", "other", "bought", "seen", "user"]


def held_rows(table):
    return sum(len(term.gradients.grad_output) for term in terms_of(table.grad._queue.read()))


def lone_model(device, rows):
    ours = EmbeddingBag(rows, WIDTH, mode="mean", include_last_offset=True, device=device)
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        ours.weight.detach().double(), False, mode="mean", include_last_offset=True
    )
    return ours, theirs, lambda model, ids, offsets: model(ids, offsets), 1


def collection_model(device, rows):
    modes = {"users": "sum", "films": "mean", "tags": "sum"}
    shapes = dict.fromkeys(TABLES, (rows, WIDTH))
    ours = EmbeddingBagCollection(shapes, mode=modes, features=FEATURES, device=device)

    def run(model, ids, offsets):
        out = model(KeyedBags(KEYS, ids, offsets))
        return out.values() if model is ours else out

    return ours, Separate(ours).double(), run, len(KEYS)


@pytest.mark.parametrize("make", [lone_model, collection_model])
@pytest.mark.parametrize("rows, named", [(50, 50), (30_000, 50), (30_000, 30_000)])
@pytest.mark.parametrize("use", ["none", "hook", "edit"])
def test_it_holds_the_summed_rows_where_they_are_fewer(pytorch, make, rows, named, use):
    ours, theirs, run, keys = make(pytorch.device, rows)
    optimizers = optim.SGD(ours.parameters(), 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    table = next(ours.parameters())
    if use == "hook" and make is lone_model:
        table.register_hook(lambda grad: None)
    for seed in range(10):
        inputs = bags(pytorch.device, seed, keys * BATCH, 3 * keys * BATCH, named)
        upstream = None
        for model in (ours, theirs):
            out = run(model, *inputs)
            upstream = torch.randn_like(out) if upstream is None else upstream.double()
            out.backward(upstream)
            if use == "edit" and seed == 1:
                torch._foreach_mul_([own.grad for own in model.parameters()], 0.5)
        assert held_rows(table) <= 3 * BATCH + named
    assert named == 50 or held_rows(table) == 10 * BATCH
    for optimizer in optimizers:
        optimizer.step()
    assert_close(ours.state_dict(), theirs.float().state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [lone_model, collection_model])
def test_one_bad_batch_among_them_stops_the_update(torch_gpu, make):
    ours, _, run, keys = make(torch_gpu.device, 50)
    optimizer = optim.SGD(ours.parameters(), 0.01)
    before = {name: own.clone() for name, own in ours.state_dict().items()}
    for seed in range(5):
        ids, offsets = bags(torch_gpu.device, seed, keys * BATCH, keys * BATCH, 50)
        ids[0] = 50 if seed == 1 else 0
        out = run(ours, ids, offsets)
        if seed == 1:
            with pytest.raises(IndexError):
                cuembed.synchronize()
        out.sum().backward()
    optimizer.step()
    assert_close(ours.state_dict(), before, rtol=0, atol=0)
