"""The fused optimizers in PyTorch's training loops, against PyTorch's own."""

import copy
import gc
import io
import pickle

import pytest
import torch
from support.pytorch.torch_models import (
    ROWS,
    WIDTH,
    Separate,
    assert_same_parameters,
    batch,
    collection,
    keyed_bags,
    loss,
    twins,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cuembed
from cuembed.torch import Embedding, convert, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

# With an eps that keeps rounding errors in tiny gradients small.
PAIRS = {
    "SGD": (optim.SGD, torch.optim.SGD, {"lr": 0.01}),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad, {"lr": 0.1, "eps": 0.01}),
    "Adam": (optim.Adam, torch.optim.SparseAdam, {"lr": 0.1, "eps": 0.01}),
}


def trainees(device, rule="Adam"):
    """Ours and then PyTorch's, each a model and the optimizer of its tables."""
    fused, reference, options = PAIRS[rule]
    theirs, ours = twins(device, sparse=True)
    return (ours, fused(ours.tables(), **options)), (theirs, reference(theirs.tables(), **options))


def collections(device, mode="sum", groups=lambda model: list(model.parameters())):
    ours = collection(device, mode)
    theirs = Separate(ours, sparse=True)
    fused, reference, options = PAIRS["Adam"]
    return (ours, fused(groups(ours), **options)), (theirs, reference(groups(theirs), **options))


def any_loss(model, seed):
    device = next(model.parameters()).device
    if hasattr(model, "tokens"):
        return loss(model, batch(device, seed))
    out = model(keyed_bags(device, seed))
    return (out if isinstance(out, torch.Tensor) else out.values()).float().square().sum()


def train(model, optimizer, steps=range(3), passes=1):
    for step in steps:
        optimizer.zero_grad()
        for i in range(passes):
            any_loss(model, 10 * step + i).backward()
        optimizer.step()


def assert_same_models(both):
    assert_same_parameters(both[0][0], both[1][0])


@pytest.mark.parametrize("rule", PAIRS)
@pytest.mark.parametrize("passes", [1, 3])
def test_a_step_is_pytorchs(pytorch, rule, passes):
    both = trainees(pytorch.device, rule)
    for model, optimizer in both:
        train(model, optimizer, passes=passes)
    assert_same_models(both)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_collections_step_is_pytorchs(pytorch, mode, passes):
    both = collections(pytorch.device, mode)
    for model, optimizer in both:
        train(model, optimizer, passes=passes)
    assert_same_models(both)


@pytest.mark.parametrize(
    "groups",
    [
        lambda model: list(model.parameters())[::-1],
        lambda model: list(model.parameters())[1:],
        lambda model: [{"params": [p], "lr": 0.1 / i} for i, p in enumerate(model.parameters(), 1)],
    ],
)
def test_a_collections_tables_in_any_groups(pytorch, groups):
    both = collections(pytorch.device, groups=groups)
    for model, optimizer in both:
        train(model, optimizer)
    assert_same_models(both)


def test_a_table_that_leaves_its_collection_keeps_its_state(pytorch):
    both = collections(pytorch.device)
    for model, optimizer in both:
        for step, is_frozen in enumerate([False, True, False, False]):
            model.embedding_bags["films"].requires_grad_(not is_frozen)
            train(model, optimizer, [step])
    assert_same_models(both)


@pytest.mark.parametrize(
    "name, options",
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("RowwiseAdagrad", {}),
        ("Adam", {}),
        ("RowwiseAdagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.3}),
        ("RowwiseAdam", {"betas": (0.5, 0.7), "decoupled_decay": 0.1}),
        ("Ftrl", {"l1": 0.1, "l2": 0.2, "beta": 0.3}),
    ],
)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_one_lookup_is_the_librarys_fused_step(pytorch, monkeypatch, name, options, mode):
    bag = cuembed.torch.EmbeddingBag(ROWS, WIDTH, mode=mode).to(pytorch.device, torch.bfloat16)
    table = bag.weight.detach().clone()
    ours = getattr(optim, name)(bag.parameters(), 0.1, seed=7, **options)
    plain = getattr(cuembed.optim, name)(table, 0.1, seed=7, **options)
    for stores_a_gradient in ("backward", "backward_compressed", "apply"):
        monkeypatch.delattr(cuembed._core, stores_a_gradient)
    for seed in range(3):
        indices = batch(pytorch.device, seed)[0]
        out, t = cuembed.forward(table, indices, mode=mode, return_transpose=True)
        plain.step(out, t)
        ours.zero_grad()
        bag(indices).backward(out)
        ours.step()
    assert torch.equal(bag.weight, table)


def test_a_collection_stores_no_gradient(monkeypatch):
    both = collections("cpu")
    for stores_a_gradient in ("backward", "backward_compressed", "apply"):
        monkeypatch.delattr(cuembed._core, stores_a_gradient)
    for model, optimizer in both:
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(any_loss(model, 0)).backward()
        scaler.step(optimizer)
    assert_same_models(both)


def test_scaling_by_frequency(pytorch):
    theirs = nn.Embedding(ROWS, WIDTH, scale_grad_by_freq=True, device=pytorch.device)
    ours = convert(copy.deepcopy(theirs))
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), 0.1)
        loss(model, batch(pytorch.device)[:1]).backward()
        optimizer.step()
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_table_tied_to_a_layer(pytorch, passes):
    theirs = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS, bias=False))
    theirs[1].weight = theirs[0].weight
    ours = convert(copy.deepcopy(theirs.to(pytorch.device)))
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), 1e-4)
        for seed in range(passes):
            loss(model, batch(pytorch.device, seed)[:1]).backward()
        optimizer.step()
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize("sparse", [False, True])
def test_it_takes_the_gradients_of_pytorchs_modules(pytorch, sparse):
    theirs, _ = twins(pytorch.device, sparse=sparse)
    other = copy.deepcopy(theirs)
    train(theirs, torch.optim.Adagrad(theirs.tables(), 0.1, eps=0.01))
    train(other, optim.Adagrad(other.tables(), 0.1, eps=0.01))
    assert_same_parameters(other, theirs)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_models_zero_grad_drops_the_queue(set_to_none):
    both = trainees("cpu", "SGD")
    for model, optimizer in both:
        any_loss(model, 0).backward()
        model.zero_grad(set_to_none)
        optimizer.step()
        any_loss(model, 1).backward()
        optimizer.step()
    assert_same_models(both)


def test_only_what_reaches_grad_is_queued(pytorch):
    (ours, _optimizer), (theirs, _) = trainees(pytorch.device)
    found, expected = (torch.autograd.grad(any_loss(m, 0), m.tables()) for m in (ours, theirs))
    assert_close([grad.to_dense() for grad in found], [grad.to_dense() for grad in expected])
    any_loss(ours, 0).backward(inputs=[ours.gate, ours.tokens.weight])
    assert ours.bags.weight.grad is None and "queued" in repr(ours.tokens.weight.grad)


def test_a_tables_hooks_get_its_gradient():
    both = trainees("cpu", "SGD")
    for model, optimizer in both:
        model.bags.weight.register_hook(lambda grad: 3 * grad)
        train(model, optimizer)
    assert_same_models(both)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("of_collection", [False, True])
def test_clipping(pytorch, foreach, of_collection):
    theirs, ours = twins(pytorch.device)
    if of_collection:
        theirs = Separate(ours := collection(pytorch.device))
    norms = []
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind([p for p in model.parameters() if p.dim() == 2], 1.0)
        any_loss(model, 0).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach))
        optimizer.step()
    assert_close(*norms)
    assert_same_parameters(ours, theirs)


def test_a_queued_gradient_acts_as_the_dense_one(pytorch):
    theirs, ours = twins(pytorch.device)
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.tables(), 0.1)
        any_loss(model, 0).backward()
        model.tokens.weight.grad.data.div_(4)
        model.bags.weight.grad.data = -model.bags.weight.grad
        model.tokens.weight.grad[2:9] = 1
        nn.utils.clip_grad_value_(model.bags.parameters(), 0.1)
        any_loss(model, 1).backward()
        optimizer.step()
    assert_close(ours.bags.weight.grad + 0, theirs.bags.weight.grad)
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
        # This one also changes the betas.
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=5),
    ],
)
def test_rate_schedulers(pytorch, schedule):
    both = trainees(pytorch.device)
    for model, optimizer in both:
        scheduler = schedule(optimizer)
        for step in range(4):
            train(model, optimizer, [step])
            scheduler.step()
    assert_same_models(both)


@pytest.mark.parametrize("make", [trainees, collections])
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler(pytorch, make, unscales):
    both = make(pytorch.device)
    for model, optimizer in both:
        scaler = torch.amp.GradScaler(pytorch.device, init_scale=1024)
        for step, factor in enumerate([1, float("inf"), 1]):
            optimizer.zero_grad()
            scaler.scale(factor * any_loss(model, step)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    assert_same_models(both)


def test_grad_scaler_on_a_float16_table(pytorch):
    table = Embedding.from_pretrained(torch.ones(3, 2).to(pytorch.device).half(), freeze=False)
    optimizer, scaler = (
        optim.SGD(table.parameters(), 2.0**-8),
        torch.amp.GradScaler(pytorch.device, 2.0**14),
    )
    # The sum of the scaled gradients does not fit in float16.
    out = table(torch.ones(128, dtype=torch.int64, device=pytorch.device))
    scaler.scale(out.float().sum()).backward()
    scaler.step(optimizer)
    assert table.weight[:, 0].tolist() == [1, 0.5, 1]


def saved(*objects):
    file = io.BytesIO()
    torch.save([each.state_dict() for each in objects], file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


@pytest.mark.parametrize("make", [trainees, collections])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_resumed_training_has_the_same_bits(pytorch, make, has_stepped):
    first, second = (make(pytorch.device)[0] for _ in range(2))
    for model, _ in (first, second):
        model.bfloat16()
    train(*first)
    if has_stepped:
        train(*second, [9])
    for target, state in zip(second, saved(*first), strict=True):
        target.load_state_dict(state)
    copies = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    train(*first, [3, 4])
    for model, optimizer in (second, *copies):
        train(model, optimizer, [3, 4])
        assert_close(model.state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rule", PAIRS)
def test_it_resumes_from_pytorchs_optimizer(pytorch, rule):
    both = trainees(pytorch.device, rule)
    train(*both[1])
    for target, state in zip(both[0], saved(*both[1]), strict=True):
        target.load_state_dict(state)
    for model, optimizer in both:
        train(model, optimizer, [3, 4])
    assert_same_models(both)


def test_it_takes_the_decay_and_the_first_sum_of_pytorchs_adagrad(pytorch):
    ours, theirs = (nn.Parameter(torch.ones(3, 2, device=pytorch.device)) for _ in range(2))
    fused = optim.Adagrad([ours])
    reference = torch.optim.Adagrad([theirs], 0.5, weight_decay=0.7, initial_accumulator_value=3)
    fused.load_state_dict(reference.state_dict())
    for table, optimizer in ((ours, fused), (theirs, reference)):
        table.grad = torch.full_like(table, 2)
        optimizer.step()
    assert_close(ours, theirs)
    assert fused.param_groups[0]["initial_accumulator_value"] == 3


def test_a_subclass_keeps_its_rule():
    class Logged(optim.Ftrl):
        pass

    (state,) = Logged(Embedding(3, 2).parameters()).state.values()
    assert list(state) == ["step", "accumulator", "linear"]


@pytest.mark.parametrize("rule", [optim.Ftrl, optim.RowwiseAdam])
def test_a_compiled_step(pytorch, rule):
    def step(model, optimizer, inputs):
        optimizer.zero_grad()
        loss(model, inputs).backward()
        optimizer.step()

    torch.compiler.reset()
    models = [twins(pytorch.device)[1] for _ in range(2)]
    for model, run in zip(models, (step, torch.compile(step, backend="aot_eager")), strict=True):
        optimizer = rule(model.tables(), 0.1)
        for seed in range(2):
            run(model, optimizer, batch(pytorch.device, seed))
    assert_same_parameters(*models)


def test_the_state_follows_a_moved_model(pytorch):
    moved, stays = (trainees("cpu")[0] for _ in range(2))
    for pair in (moved, stays):
        train(*pair)
    moved[0].to(pytorch.device, torch.float64)
    assert moved[0].bags.weight.grad.to_dense().dtype == torch.float64
    for pair in (moved, stays):
        pair[1].step()
        train(*pair, [3])
    assert_same_parameters(moved[0].to("cpu", torch.float32), stays[0])


def test_a_saved_table_is_plain_weights():
    model, optimizer = collections("cpu")[0]
    train(model, optimizer, [0])
    table, file = next(model.parameters()), io.BytesIO()
    torch.save([table, table.grad], file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=True), [table, table.grad.to_dense()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pytorch, reentrant):
    both = trainees(pytorch.device)
    one = torch.ones((), device=pytorch.device, requires_grad=True)
    for model, optimizer in both:
        checkpoint(lambda x, m: x * any_loss(m, 0), one, model, use_reentrant=reentrant).backward()
        optimizer.step()
    assert "queued" in repr(both[0][0].bags.weight.grad)
    assert_same_models(both)


def test_gradients_are_stored_again_once_the_optimizer_is_gone():
    model, optimizer = trainees("cpu")[0]
    del optimizer
    gc.collect()
    any_loss(model, 0).backward()
    assert model.bags.weight.grad.is_sparse


@pytest.mark.parametrize("passes", [1, 2])
def test_a_bad_index_changes_nothing(pytorch, passes):
    table = Embedding(3, 2, device=pytorch.device)
    before, optimizer = table.weight.detach().clone(), optim.SGD(table.parameters(), 1)
    with pytest.raises(IndexError):
        for last in [2, 3][-passes:]:
            table(torch.tensor([1, last], device=pytorch.device)).sum().backward()
        optimizer.step()
        cuembed.synchronize()
    assert torch.equal(table.weight, before)


def test_bad_arguments():
    model = twins("cpu")[1]
    with pytest.raises(ValueError, match="only embedding tables"):
        optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="lr is -1"):
        optim.SGD(model.tables(), -1)
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        optim.Adam(model.tables(), betas=(1, 0))
    nesterov = torch.optim.SGD(model.tables(), momentum=0.9, nesterov=True)
    with pytest.raises(ValueError, match="nesterov"):
        optim.SGD(model.tables()).load_state_dict(nesterov.state_dict())
    with pytest.raises(ValueError, match=r"weight_decay is 0\.1, which it does not have"):
        optim.Ftrl([{"params": model.tables(), "weight_decay": 0.1}])
    adagrad = torch.optim.Adagrad(model.tables())
    with pytest.raises(ValueError, match=r"expects {'row_sum'"):
        optim.RowwiseAdagrad(model.tables()).load_state_dict(adagrad.state_dict())


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (optim.SGD, "nesterov"),
        (optim.SGD, "dampening"),
        (optim.Adagrad, "maximize"),
        (optim.RowwiseAdagrad, "lr_decay"),
        (optim.Adam, "weight_decay"),
        (optim.RowwiseAdam, "amsgrad"),
    ],
)
def test_an_option_that_it_lacks_is_refused_in_a_live_group(kind, option):
    table = torch.nn.Parameter(torch.ones(3, 2))
    optimizer = kind([table], lr=0.5)
    cuembed.torch.embedding(torch.tensor([1]), table).sum().backward()
    optimizer.param_groups[0][option] = 1
    with pytest.raises(ValueError, match=f"{option} is 1, which it does not have"):
        optimizer.step()
    assert table.eq(1).all()
    optimizer.param_groups[0][option] = 0
    optimizer.step()
    assert table[:, 0].tolist() == pytest.approx([1, 0.5, 1])


def test_a_steps_hooks_and_the_profiler_see_it():
    table = cuembed.torch.Embedding(3, 2)
    optimizer, seen = optim.SGD(table.parameters(), 1), []
    registers = (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    )
    for register in registers:
        with register(lambda *_, register=register: seen.append(register)):
            optim.SGD(cuembed.torch.Embedding(3, 2).parameters(), 1)
            optimizer.step()
        optimizer.step()
    assert seen == list(registers)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


def test_the_rate_may_change_and_come_back(pytorch):
    rows = torch.zeros(1, 1, device=pytorch.device)
    table = cuembed.torch.Embedding.from_pretrained(rows, freeze=False)
    optimizer = optim.SGD(table.parameters(), 1)
    table(torch.tensor([0], device=pytorch.device)).sum().backward()
    for rate in (1, 1, 10, torch.tensor(100.0, device=pytorch.device), 10):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    assert rows.item() == -122
