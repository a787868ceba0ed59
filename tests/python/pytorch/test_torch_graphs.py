"""Whole training steps in CUDA graphs."""

import gc

import pytest
import torch
from support.pytorch.torch_models import (
    FEATURES,
    assert_same_gradients,
    assert_same_parameters,
    bags,
    batch,
    collection,
    loss,
    twins,
)

from cuembed.torch import KeyedBags, optim


def captured(gpu, work):
    """Runs `work` once, as capture needs, and gives a function that replays it."""
    stream = gpu.new_stream()
    gpu.wait()
    with gpu.use(stream):
        work()
    replay = gpu.capture(stream, work)[1]

    def run():
        gpu.wait()
        replay()
        gpu.wait()

    return run


@pytest.mark.parametrize("options", [{}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}], ids=str)
def test_forward_and_a_dense_backward(torch_gpu, options):
    plain, graphed = (twins("cuda", **options)[1] for _ in range(2))
    inputs = batch("cuda")

    def work(model):
        model.zero_grad()
        loss(model, inputs).backward()

    replay = captured(torch_gpu, lambda: work(graphed))
    work(plain)
    for seed in (1, 2):
        torch._foreach_copy_(inputs, batch("cuda", seed))
        replay()
        work(plain)
        assert_same_gradients(graphed, plain)


@pytest.mark.parametrize("of_collection", [False, True])
def test_a_fused_step_advances_and_sees_its_schedule(torch_gpu, of_collection):
    def tensors(seed):
        return bags("cuda", seed, count=20, nnz=50) if of_collection else batch("cuda", seed)

    def make():
        model = collection("cuda") if of_collection else twins("cuda")[1]
        tables = model.parameters() if of_collection else model.tables()
        optimizer = optim.Adam(tables, torch.tensor(0.1, device="cuda"), eps=0.01)

        def work():
            model.zero_grad()
            out = (
                model(KeyedBags(list(FEATURES), *inputs)).values()
                if of_collection
                else model(*inputs)
            )
            out.square().sum().backward()
            optimizer.step()

        return model, work, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    inputs = tensors(0)
    (plain, step, schedule), (graphed, work, graphed_schedule) = make(), make()
    replay = captured(torch_gpu, work)
    step()
    for seed in (1, 2, 3):
        torch._foreach_copy_(inputs, tensors(seed))
        schedule.step()
        graphed_schedule.step()
        replay()
        step()
    assert_same_parameters(graphed, plain)


def test_make_graphed_callables(torch_gpu):
    theirs, ours = twins("cuda")
    graphed = torch.cuda.make_graphed_callables(ours, batch("cuda"))
    for model in (graphed, theirs):
        loss(model, batch("cuda", 1)).backward()
    assert_same_gradients(ours, theirs)


def test_a_sparse_gradient_is_refused(torch_gpu):
    model, inputs = twins("cuda", sparse=True)[1], batch("cuda")
    with pytest.raises(RuntimeError, match=r"sparse=True.*CUDA graph"):
        captured(torch_gpu, lambda: model.tokens(inputs[0]).sum().backward())


def small_loop(of_collection):
    """A model, its optimizer, the tensors that it reads, and its forward and backward."""
    model = collection("cuda") if of_collection else twins("cuda")[1]
    tables = list(model.parameters()) if of_collection else model.tables()

    def tensors(seed):
        return bags("cuda", seed, count=20, nnz=50) if of_collection else batch("cuda", seed)

    inputs = tensors(0)

    def compute(factor=1):
        out = (
            model(KeyedBags(list(FEATURES), *inputs)).values() if of_collection else model(*inputs)
        )
        (out.square().sum() * factor).backward()

    return model, tables, lambda seed: torch._foreach_copy_(inputs, tensors(seed)), compute


OUTSIDE = {
    "nothing": lambda tables: None,
    "a look": lambda tables: [table.grad.norm() for table in tables],
    "clipping": lambda tables: torch.nn.utils.clip_grad_norm_(tables, 0.5),
    "one table's scale": lambda tables: tables[0].grad.mul_(3),
    "clamping": lambda tables: torch.nn.utils.clip_grad_value_(tables, 0.5),
    "a dense edit": lambda tables: tables[1].grad.add_(tables[1].detach(), alpha=0.1),
}


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("outside", [*OUTSIDE, "GradScaler"])
@pytest.mark.parametrize("of_collection", [False, True])
def test_a_step_outside_the_graph_uses_each_replays_gradient(
    torch_gpu, of_collection, outside, zeroes
):
    def train(is_graphed):
        model, tables, load, compute = small_loop(of_collection)
        optimizer = optim.Adagrad(tables, 0.1, eps=0.1)
        scaler = torch.amp.GradScaler("cuda", 64, enabled=outside == "GradScaler")
        factor = scaler.scale(torch.ones((), device="cuda"))

        def run():
            model.zero_grad()
            compute(factor)

        run = captured(torch_gpu, run) if is_graphed else run
        for seed in (1, 2, 3):
            load(seed)
            if zeroes:
                optimizer.zero_grad(set_to_none=False)
            run()
            OUTSIDE.get(outside, OUTSIDE["nothing"])(tables)
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_same_parameters(train(True), train(False))


@pytest.mark.parametrize("graphs", [1, 2])
@pytest.mark.parametrize("inside", OUTSIDE)
@pytest.mark.parametrize("of_collection", [False, True])
def test_edits_and_steps_inside_graphs(torch_gpu, of_collection, inside, graphs):
    def train(is_graphed):
        model, tables, load, compute = small_loop(of_collection)
        optimizer, stream = optim.Adagrad(tables, 0.1, eps=0.1), torch_gpu.new_stream()
        halves = [
            lambda: (model.zero_grad(), compute()),
            lambda: (OUTSIDE[inside](tables), optimizer.step()),
        ]
        parts = halves if graphs == 2 else [lambda: [half() for half in halves]]
        torch_gpu.wait()
        with torch_gpu.use(stream):
            for part in parts:
                part()
            if is_graphed:
                parts = [torch_gpu.capture(stream, part)[1] for part in parts]
            for seed in (1, 2, 3):
                load(seed)
                for part in parts:
                    part()
                    norms.append(tables[0].grad.norm().item())
        torch_gpu.wait()
        return model

    norms = []
    assert_same_parameters(train(True), train(False))
    torch.testing.assert_close(
        norms[: len(norms) // 2], norms[len(norms) // 2 :], rtol=1e-4, atol=0
    )


def test_a_copy_of_a_replayed_gradient_keeps_its_numbers(torch_gpu):
    model, tables, load, compute = small_loop(False)
    _optimizer = optim.SGD(tables)
    replay = captured(
        torch_gpu, lambda: (model.zero_grad(), compute(), tables[0].grad.clamp_(max=1))
    )
    replay()
    copy, expected = tables[0].grad.clone(), tables[0].grad.to_dense()
    load(1)
    replay()
    assert torch.equal(copy, expected) and not torch.equal(tables[0].grad, expected)


def test_what_a_graph_could_not_follow_is_refused(torch_gpu):
    model, tables, _, compute = small_loop(False)
    optimizer, stream = optim.SGD(tables), torch_gpu.new_stream()
    with torch_gpu.use(stream):
        compute()
        optimizer.step()
    tokens = batch("cuda")[0]
    for work in (optimizer.step, lambda: model.tokens(tokens).sum().backward()):
        with pytest.raises(RuntimeError, match="from outside the capture"):
            torch_gpu.capture(stream, work)
    # An error's traceback holds its graph, and destroying that would spoil a later capture.
    gc.collect()
    model.zero_grad()
    torch_gpu.capture(stream, compute)
    torch_gpu.capture(stream, optimizer.step)
    with pytest.raises(RuntimeError, match="from one CUDA graph to another"):
        tables[0].grad.mul_(2)
