"""A model with a large collection, trained as users train it, against one with plain gradients."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuembed.torch import EmbeddingBagCollection, KeyedBags, clip_grad_norm_, optim

KEYS = [f"t{number}" for number in range(40)]


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection(dict.fromkeys(KEYS, (9, 4)), mode="mean")
        self.head = nn.Linear(4 * len(KEYS), 1)

    def forward(self, ids, scale):
        batch = KeyedBags(KEYS[::-1], ids, torch.arange(0, len(ids) + 1, 2, device=ids.device))
        return self.head(self.tables(batch).values() * scale).float().sin().mean()


def saved_and_loaded(run, *inputs):
    file = io.BytesIO()
    torch.save(run, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(run)):
        assert_close(twin(*inputs), run(*inputs))
    return run(*inputs)


def under_autocast(run, ids, scale):
    with torch.autocast(ids.device.type, torch.bfloat16):
        return run(ids, scale)


def after_validation(run, *inputs):
    with torch.inference_mode():
        run.eval()(*inputs)
    return run.train()(*inputs)


WAYS = {
    "plain": lambda run, *inputs: run(*inputs),
    "twice": lambda run, ids, scale: run(ids, scale) + run(ids.flip(0), scale),
    "checkpoint": lambda run, *inputs: checkpoint(run, *inputs, use_reentrant=False),
    "reentrant checkpoint": lambda run, *inputs: checkpoint(run, *inputs, use_reentrant=True),
    "autocast": under_autocast,
    "saved": saved_and_loaded,
    "validated": after_validation,
}


def train(model, optimizers, compute, device, clip=clip_grad_norm_):
    scaler, generator = torch.amp.GradScaler(device), torch.Generator().manual_seed(1)
    for step in range(4):
        for _ in range(2):
            ids = torch.randint(9, (6 * len(KEYS),), generator=generator).to(device)
            scale = torch.ones((), device=device, requires_grad=True)
            scaler.scale(compute(step, ids, scale)).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        clip(model.parameters(), 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for cleared in [model] if step == 1 else optimizers:
            cleared.zero_grad()
        assert all(parameter.grad is None for parameter in model.parameters())


def assert_trains_alike(device, make_compute):
    ours = Ranker().to(device)
    plain = copy.deepcopy(ours)
    fused = optim.SGD(ours.tables.parameters(), 0.5), torch.optim.SGD(ours.head.parameters(), 0.5)
    train(ours, fused, make_compute(ours), device)
    unfused = [torch.optim.SGD(plain.parameters(), 0.5)]
    train(plain, unfused, make_compute(plain), device, nn.utils.clip_grad_norm_)
    assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_it_trains_as_with_plain_gradients(pytorch, way):
    assert_trains_alike(pytorch.device, lambda model: lambda _, *inputs: WAYS[way](model, *inputs))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_and_eager_steps_take_turns(pytorch, fullgraph):
    def taking_turns(model):
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
        return lambda step, *inputs: (compiled if step % 2 else model)(*inputs)

    assert_trains_alike(pytorch.device, taking_turns)


def test_a_graph_is_captured_after_eager_steps(torch_gpu):
    ours = Ranker().cuda()
    twin, ids = copy.deepcopy(ours), torch.randint(9, (6 * len(KEYS),), device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())

    def stepper(model):
        optimizer = optim.Adam(model.tables.parameters(), 0.1)
        model.head.requires_grad_(False)

        def step():
            optimizer.zero_grad()
            model(ids, 1.0).backward()
            optimizer.step()

        return step

    with torch.cuda.stream(stream):
        captured, eager = stepper(ours), stepper(twin)
        captured(), captured()
        with torch.cuda.graph(graph, stream=stream):
            captured()
        graph.replay(), captured(), captured(), graph.replay()
        for _ in range(6):
            eager()
    torch.cuda.synchronize()
    assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)
