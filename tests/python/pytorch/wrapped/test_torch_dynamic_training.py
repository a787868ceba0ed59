"""Training on raw ids, against the same model with a vocabulary and plain tables."""

import gc
import sys
from functools import partial

import pytest
import torch
from support.optim.rules import RULES
from support.pytorch.dynamic_models import (
    assert_like_plain,
    assert_same_bits,
    batch,
    dynamic_model,
    new_table,
    optimizer_for,
    raw,
    train,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import cuembed.torch as ct


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("rule", RULES)
def test_every_optimizer(pytorch, rule):
    models = twins(pytorch.device)
    for model in models:
        train(
            model, optimizer_for(model, RULES[rule][0], **RULES[rule][1]), pytorch.device, range(4)
        )
    assert_like_plain(*models)


def under_autocast(model, rows, *rest):
    with torch.autocast(rows.device.type, torch.bfloat16):
        return model(rows, *rest)


def offloaded(model, *inputs):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return model(*inputs)


def with_a_retained_graph(model, *inputs):
    loss = model(*inputs)
    loss.backward(retain_graph=True)
    return loss


def with_a_hook(model, *inputs):
    if not model.tokens.weight._backward_hooks:
        for weight in (model.tokens.weight, model.pooled.embedding_bags["tags"].weight):
            weight.register_hook(lambda grad: grad * 2)
    return model(*inputs)


WAYS = {
    "plain": lambda model, *inputs: model(*inputs),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "autocast": under_autocast,
    "retained graph": with_a_retained_graph,
    "offloaded": offloaded,
    "hook": with_a_hook,
}
CLIPS = {
    "ours": partial(ct.clip_grad_norm_, max_norm=0.5),
    "PyTorch's": partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    "largest": partial(nn.utils.clip_grad_norm_, max_norm=0.5, norm_type="inf"),
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.5),
}


def train_with_everything(model, run, device, clip=CLIPS["ours"], micro_batches=2):
    """With accumulation, clipping and a scaler, which skips the second step."""
    optimizer, scaler = optimizer_for(model, "Adagrad", eps=0.1), torch.amp.GradScaler(device, 4.0)
    for step in range(4):
        for number in range(micro_batches):
            scale = torch.ones((), device=device, requires_grad=True)
            loss = run(*batch(device, 10 * step + number), scale)
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        clip(model.parameters())
        scaler.step(optimizer)
        scaler.update()
        (model if step == 2 else optimizer).zero_grad()
    assert scaler.get_scale() == 2


@pytest.mark.parametrize("way", WAYS)
def test_with_accumulation_clipping_and_a_skipped_step(pytorch, way):
    models = twins(pytorch.device)
    for model in models:
        train_with_everything(model, partial(WAYS[way], model), pytorch.device)
    assert_like_plain(*models)


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("clip", CLIPS)
def test_each_kind_of_clipping(pytorch, clip, mode):
    models = twins(pytorch.device, mode)
    for model in models:
        train_with_everything(model, model, pytorch.device, CLIPS[clip])
    assert_like_plain(*models)


def test_a_table_grows_between_many_large_micro_batches(pytorch):
    table, ids = new_table(pytorch.device), raw(torch.arange(20_000, device=pytorch.device))
    module = ct.Embedding.from_pretrained(table, freeze=False)
    optimizer = ct.optim.SGD(module.parameters(), lr=1)
    for count in (1, 100, 10_000, 20_000):
        module(ids[:count].repeat(20_000 // count)).sum().backward()
    before = module(ids)
    optimizer.step()
    moved = (before - module(ids))[[0, 99, 100, 10_000], 0].round()
    assert moved.tolist() == [20_203, 203, 3, 1]


@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_it_is_compiled_as_one_graph(pytorch, way):
    ours, plain = twins(pytorch.device)
    run = torch.compile(lambda *x: WAYS[way](ours, *x), fullgraph=True, backend="aot_eager")
    train_with_everything(ours, run, pytorch.device)
    train_with_everything(plain, plain, pytorch.device)
    assert_like_plain(ours, plain)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_step_before_the_weights_gradient_is_an_error(pytorch, is_compiled):
    bag = ct.EmbeddingBag.from_pretrained(new_table(pytorch.device), freeze=False, mode="sum")
    optimizer, ids = ct.optim.SGD(bag.parameters(), lr=1), pytorch.put([[5]])
    run = torch.compile(bag, fullgraph=True, backend="aot_eager") if is_compiled else bag
    late = run(ids, None, torch.ones(1, 1, device=pytorch.device, requires_grad=True))
    bag(ids).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.sum().backward()


class Lookups(nn.Module):
    """Nothing but lookups, so that Inductor has no kernel to build."""

    def __init__(self, device):
        super().__init__()
        self.tokens = ct.Embedding.from_pretrained(
            new_table(device, admit_after=2, admission_counters=1 << 18), freeze=False
        )
        self.pooled = ct.EmbeddingBagCollection(
            {name: new_table(device) for name in "ab"}, mode="sum"
        )

    def forward(self, ids, offsets):
        return self.tokens(ids), self.pooled(ct.KeyedBags(["a", "b"], ids, offsets)).values()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_follows_growth_and_the_training_flag(pytorch, mode):
    if mode != "default" and not pytorch.on_gpu:
        pytest.skip("the compiler records CUDA graphs only on a GPU")
    eager, compiled = Lookups(pytorch.device), Lookups(pytorch.device)
    whole = torch.compile(compiled, fullgraph=True, dynamic=True, mode=mode)
    for model, run in ((eager, eager), (compiled, whole)):
        optimizer = ct.optim.Adam(model.parameters(), lr=0.1)
        for count in (8, 8, 8, 5_000, 9_000):
            inputs = (
                raw(torch.arange(count, device=pytorch.device)),
                pytorch.put([0, 2, 3, 5, count]),
            )
            optimizer.zero_grad()
            sum(out.sin().sum() for out in run(*inputs)).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()
            assert not any(out.any() for out in run(inputs[0] + 1, inputs[1]))
    assert 5_000 <= len(compiled.tokens.weight.table) < 9_000
    assert_same_bits(compiled, eager)


@pytest.mark.parametrize("max_rows", [None, 16])
def test_a_cuda_graph_admits_and_evicts(torch_gpu, max_rows):
    def stepper(model):
        optimizer = ct.optim.Adam(model.parameters(), lr=0.1)
        for weight in model.parameters() if max_rows is None else ():
            weight.table.reserve(1_000)

        def step():
            optimizer.zero_grad()
            model(ct.KeyedBags(["a", "b"], ids, offsets)).values().sin().sum().backward()
            ct.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

        return step

    graphed, eager = (
        ct.EmbeddingBagCollection(
            {n: new_table("cuda", max_rows=max_rows) for n in "ab"}, mode="sum"
        )
        for _ in range(2)
    )
    ids, offsets = torch.arange(16, device="cuda"), torch.arange(0, 17, 4, device="cuda")
    stream = torch_gpu.new_stream()
    torch_gpu.wait()
    with torch_gpu.use(stream):
        captured, plain = stepper(graphed), stepper(eager)
        captured(), plain()
    replay = torch_gpu.capture(stream, captured)[1]
    for _ in range(4):
        with torch_gpu.use(stream):
            ids += 5
            replay(), plain()
    torch_gpu.wait()
    assert len(graphed.embedding_bags["a"].weight.table) == (max_rows or 28)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


@pytest.mark.parametrize(("evict", "micro_batches"), [("lru", 1), ("lfu", 1), ("lru", 3)])
def test_tables_that_are_updated_apart_evict_as_if_together(pytorch, evict, micro_batches):
    def ids_after_each_step(make_optimizers):
        tables = {name: new_table(pytorch.device, max_rows=4, evict=evict) for name in "ab"}
        model = ct.EmbeddingBagCollection(tables, mode="sum")
        optimizers, found = make_optimizers(list(model.parameters())), []
        for ids in torch.randint(9, (8, 2, 1, 3), generator=torch.Generator().manual_seed(0)):
            for part in ids.chunk(micro_batches, dim=2):
                bags = ct.KeyedBags.from_dict(dict(zip("ab", part, strict=True)))
                model(bags.to(pytorch.device)).values().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            # Unlike an optimizer's, this unpins nothing.
            model.zero_grad()
            found.append([table.ids().tolist() for table in tables.values()])
        return found

    sgd = partial(ct.optim.SGD, lr=0.1)
    together = ids_after_each_step(lambda tables: [sgd(tables)])
    assert ids_after_each_step(lambda tables: [sgd([own]) for own in tables]) == together
    assert ids_after_each_step(lambda tables: [sgd([{"params": t} for t in tables])]) == together


def test_a_step_runs_the_same_python_code_for_any_number_of_tables(pytorch):
    def calls_in_a_step(count):
        names = [f"t{number}" for number in range(count)]
        tables = {name: new_table(pytorch.device, max_rows=8) for name in names[1:]}
        model = ct.EmbeddingBagCollection(
            tables | {"t0": (1, 2)}, mode="sum", device=pytorch.device
        )
        model.embedding_bags["t1"].weight.requires_grad_(False)
        optimizer = ct.optim.Adam(model.parameters(), lr=0.1)
        bags, calls = ct.KeyedBags.from_dict({name: [0] for name in names}).to(pytorch.device), []
        # Other tests' collections would count too, for as long as they await the collector.
        gc.collect()
        for step in range(4):
            sys.setprofile((lambda *event: calls.append(event[1])) if step == 3 else None)
            try:
                optimizer.zero_grad()
                model(bags).values().sum().backward()
                optimizer.step()
            finally:
                sys.setprofile(None)
        return len(calls)

    with torch.autograd.set_multithreading_enabled(False):
        assert calls_in_a_step(70) == calls_in_a_step(35)


def test_runs_repeat_bit_for_bit(pytorch):
    models = [dynamic_model(pytorch.device, dtype="bfloat16", max_rows=20) for _ in range(2)]
    for model in models:
        train_with_everything(model, model, pytorch.device)
    assert_same_bits(*models)
