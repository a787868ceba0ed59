"""A collection with fused optimizers takes its tables together, but acts as lone modules do."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from support.pytorch.torch_models import FEATURES, TABLES, Separate, collection, keyed_bags
from torch import nn
from torch.testing import assert_close

import cuembed
from cuembed.torch import EmbeddingBag, EmbeddingBagCollection, KeyedBags, clip_grad_norm_, optim
from cuembed.torch._autograd import ownership
from cuembed.torch._grad import set_grads

OTHER_KEYS = ["tag", "other", "bought", "seen", "user", "more"]


@pytest.fixture(autouse=True, params=["cleared", "hidden"])
def after_zero_grad(request, monkeypatch):
    """Gradients that cannot be hidden, such as those of a compiled step, are really cleared."""
    if request.param == "cleared":
        monkeypatch.setattr(set_grads.SetGrads, "hide", lambda _: False)


def python_calls(step):
    """How many Python functions one call runs, once the first calls have set everything up."""
    for _ in range(3):
        step()
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    gc.disable()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            step()
    finally:
        gc.enable()
        sys.setprofile(None)
    return len(names)


def loop_over(count, device, kind):
    keys = [f"t{number}" for number in range(count)]
    model = EmbeddingBagCollection(dict.fromkeys(keys, (5, 4)), mode="sum", device=device)
    tables = list(model.parameters())
    tables[1].requires_grad_(kind not in ("frozen", "newer"))
    groups = [{"params": tables[::2]}, {"params": tables[1::2], "lr": 0.2}]
    optimizer = optim.Adam(groups if kind == "groups" else tables, 0.1)
    offsets = torch.arange(count + 1, device=device)
    weights = torch.ones(count, device=device, requires_grad=True) if kind == "weights" else None
    batch = KeyedBags(keys[::-1] if kind == "reversed" else keys, offsets[1:] % 5, offsets, weights)

    def step():
        if kind == "inference":
            with torch.inference_mode():
                return model(batch)
        optimizer.zero_grad()
        for _ in range(2 if kind == "accumulated" else 1):
            model(batch).values().sum().backward()
        if kind == "clipped":
            clip_grad_norm_(tables, 0.1)
        optimizer.step()
        tables[1].requires_grad_(kind != "frozen")
        return None

    return step


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "inference",
        "frozen",
        "newer",
        "groups",
        "reversed",
        "weights",
        "accumulated",
        "clipped",
    ],
)
def test_no_python_code_runs_for_each_table(pytorch, kind):
    few, many = (python_calls(loop_over(count, pytorch.device, kind)) for count in (4, 100))
    assert many == few


def test_a_step_makes_few_python_calls(pytorch):
    """With cold caches each takes a microsecond or two. A third of them are PyTorch's own."""
    assert python_calls(loop_over(4, pytorch.device, "plain")) <= 140


class Twins:
    """A collection, and lone modules on copies of its tables, each with the same optimizer."""

    def __init__(self, device, mode="sum", kind=optim.Adam, grouped=lambda tables: tables):
        self.ours = collection(device, mode, dtype=torch.float64)
        self.alone = cuembed.torch.convert(Separate(self.ours))
        self.models = self.ours, self.alone
        self.optimizers = [kind(grouped(list(own.parameters())), 0.1) for own in self.models]

    def each(self, action):
        """Returns what `action(model, optimizer)` gives for ours, once both agree."""
        results = [action(*pair) for pair in zip(self.models, self.optimizers, strict=True)]
        assert_close(*results, rtol=1e-6, atol=1e-6)
        assert_close(*(own.state_dict() for own in self.models), rtol=1e-6, atol=1e-6)
        assert_close(*(own.state_dict()["state"] for own in self.optimizers), rtol=1e-5, atol=1e-6)
        return results[0]

    def step(self, batch):
        def step(model, optimizer):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

        self.each(step)


def loss(model, batch):
    out = model(batch)
    return (out if isinstance(out, torch.Tensor) else out.values()).sin().sum()


def table(model, name):
    return model.embedding_bags[name].weight


def dense_grads(model):
    return [None if own.grad is None else own.grad.to_dense() for own in model.parameters()]


def two_groups(tables):
    return [{"params": tables[1:2], "lr": 0.3}, {"params": tables[::-2]}]


@pytest.mark.parametrize("kind", [optim.Adam, optim.RowwiseAdagrad])
@pytest.mark.parametrize("grouped", [list, two_groups])
def test_each_table_counts_only_its_own_steps(pytorch, kind, grouped):
    twins = Twins(pytorch.device, "mean", kind, grouped)
    for seed, frozen in enumerate(["users", "", "films tags", "users", "tags", ""]):
        for model in twins.models:
            for name in TABLES:
                table(model, name).requires_grad_(name not in frozen)
        twins.step(keyed_bags(pytorch.device, seed, OTHER_KEYS if seed % 2 else list(FEATURES)))
    state = twins.optimizers[0].state
    assert [int(state[table(twins.ours, name)]["step"]) for name in TABLES] == [4, 5, 4]


def test_a_table_that_is_also_used_alone_keeps_its_state_where_it_is(pytorch):
    twins, ids = Twins(pytorch.device), pytorch.put([[1, 2]])

    def alone(model, optimizer):
        optimizer.zero_grad()
        model.embedding_bags["films"](ids).sum().backward()
        optimizer.step()

    moments = twins.optimizers[0].state[table(twins.ours, "films")]["exp_avg"]
    for seed in range(2):
        twins.step(keyed_bags(pytorch.device, seed))
        twins.each(alone)
    assert twins.optimizers[0].state[table(twins.ours, "films")]["exp_avg"] is moments


@pytest.mark.parametrize("resumed_after", [1, 2, 3])
def test_a_resume_has_the_same_bits_whatever_was_frozen(pytorch, resumed_after):
    def start():
        model = collection(pytorch.device, dtype=torch.bfloat16)
        return model, optim.Adam(two_groups(list(model.parameters())), 0.1)

    def train(model, optimizer, steps):
        for step in steps:
            table(model, "tags").requires_grad_(step != 1)
            table(model, "users").requires_grad_(step != 2)
            optimizer.zero_grad()
            loss(model, keyed_bags(pytorch.device, step)).backward()
            optimizer.step()

    first, second = start(), start()
    train(*first, range(resumed_after))
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for pair in (first, second):
        train(*pair, range(resumed_after, 5))
    assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def add_hook(model, _):
    table(model, "tags").register_hook(lambda grad: grad * 2)


def replace_table(model, optimizer):
    bag = model.embedding_bags["tags"]
    bag.weight = nn.Parameter(bag.weight.detach() + 1)
    optimizer.add_param_group({"params": [bag.weight]})


def replace_bag(model, _):
    old = model.embedding_bags["tags"]
    model.embedding_bags["tags"] = EmbeddingBag(*old.weight.shape, mode="mean")
    model.embedding_bags["tags"].weight = old.weight


CHANGES = {
    "mode": lambda model, _: setattr(model.embedding_bags["films"], "mode", "mean"),
    "padding": lambda model, _: setattr(model.embedding_bags["films"], "padding_idx", 3),
    "module hook": lambda model, _: (
        model.embedding_bags["tags"].register_forward_hook(lambda *call: call[2] * 2) and None
    ),
    "hook": add_hook,
    "data": lambda model, _: setattr(table(model, "tags"), "data", table(model, "tags").data * 2),
    "table": replace_table,
    "bag": replace_bag,
    "eval": lambda model, _: model.eval() and None,
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "new state": lambda model, optimizer: optimizer.state[table(model, "tags")].update(
        step=torch.tensor(9)
    ),
    "left out": lambda _, optimizer: optimizer.param_groups[0]["params"].remove(
        optimizer.param_groups[0]["params"][0]
    ),
    "options": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_noticed(pytorch, change):
    twins = Twins(pytorch.device)
    for seed in range(4):
        twins.step(keyed_bags(pytorch.device, seed))
        for pair in zip(twins.models, twins.optimizers, strict=True) if seed == 1 else ():
            CHANGES[change](*pair)
            if change == "left out":
                pair[1].state.pop(table(pair[0], "users"))


def backward_for_one(model, total):
    total.backward(inputs=[table(model, "films")])


def hook_after_forward(model, total):
    add_hook(model, None)
    total.backward()


def twice(_, total):
    total.backward(retain_graph=True)
    total.backward()


def batched(model, total):
    factors = total.new_tensor([1, 2])
    return torch.autograd.grad(total, table(model, "films"), factors, is_grads_batched=True)


PASSES = {
    "grad": lambda model, total: torch.autograd.grad(total, list(model.parameters())),
    "grad of one": lambda model, total: torch.autograd.grad(total, table(model, "tags")),
    "grad of an edge": lambda model, total: torch.autograd.grad(
        total, [torch.autograd.graph.get_gradient_edge(table(model, "tags"))]
    ),
    "grad with a penalty": lambda model, total: torch.autograd.grad(
        total + table(model, "tags").square().sum(), table(model, "tags"), create_graph=True
    ),
    "batched grad": batched,
    "backward for one": backward_for_one,
    "backward with a penalty": lambda model, total: (
        total + table(model, "tags").square().sum()
    ).backward(),
    "hook after forward": hook_after_forward,
    "twice": twice,
}


@pytest.mark.parametrize("kind", PASSES)
def test_every_kind_of_backward_pass_reaches_the_tables(pytorch, kind):
    twins, batch = Twins(pytorch.device), keyed_bags(pytorch.device)
    twins.step(batch)

    def run(model, optimizer):
        optimizer.zero_grad()
        found = PASSES[kind](model, loss(model, batch)), dense_grads(model)
        optimizer.step()
        return found

    twins.each(run)


def test_a_batch_of_large_gradients_is_not_queued(pytorch, monkeypatch):
    monkeypatch.setattr(ownership, "_LEAST_KEPT_BYTES", 0)
    twins, batch = Twins(pytorch.device), keyed_bags(pytorch.device)
    twins.each(lambda model, _: batched(model, loss(model, batch)))
    assert dense_grads(twins.ours) == [None] * 3


def test_a_refused_step_leaves_the_grad_mode_as_it_was(pytorch):
    optimizer = Twins(pytorch.device).optimizers[0]
    optimizer.param_groups[0]["lr"] = -1.0
    for mode in (True, False):
        with torch.set_grad_enabled(mode):
            with pytest.raises(ValueError, match="lr is -1"):
                optimizer.step()
            assert torch.is_grad_enabled() is mode


def test_the_grad_of_other_parameters_is_pytorchs(pytorch):
    twins, other = Twins(pytorch.device), nn.Parameter(torch.ones(2))
    for _ in range(2):
        twins.step(keyed_bags(pytorch.device))
    other.grad = grad = torch.ones(2)
    assert other.grad is grad and nn.Parameter.grad.__doc__ == torch.Tensor.grad.__doc__
    with pytest.raises(RuntimeError, match="size"):
        other.grad = torch.ones(3)
    del other.grad
    assert other.grad is None


def test_a_compiled_function_may_hold_the_whole_step(pytorch):
    twins, batch, graphs = Twins(pytorch.device), keyed_bags(pytorch.device), []

    def step(model, optimizer):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for _ in range(3):
        twins.each(lambda model, own: (compiled if model is twins.ours else step)(model, own))
    assert "sin" in "".join(graphs) and "fill_" not in "".join(graphs)


def test_a_pass_for_other_inputs_leaves_the_tables_alone(pytorch):
    twins, unused = Twins(pytorch.device), torch.ones(1, requires_grad=True)
    weights = torch.rand(50, device=pytorch.device, requires_grad=True)
    batch = keyed_bags(pytorch.device, weights=weights)
    twins.each(lambda model, _: torch.autograd.grad(loss(model, batch), weights))
    loss(twins.ours, batch).backward(inputs=[weights])
    assert dense_grads(twins.ours) == [None] * 3
    inputs = [table(twins.ours, "tags"), unused]
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(loss(twins.ours, batch), inputs)
    used, missing = torch.autograd.grad(loss(twins.ours, batch), inputs, allow_unused=True)
    assert used.any() and missing is None


def test_without_its_optimizer_backward_gives_plain_gradients(pytorch):
    twins, batch = Twins(pytorch.device), keyed_bags(pytorch.device)
    twins.step(batch)
    twins.each(lambda _, optimizer: optimizer.zero_grad())
    totals = [loss(model, batch) for model in twins.models]
    del twins.optimizers
    for total in totals:
        total.backward()
    assert {type(own.grad) for own in twins.ours.parameters()} == {torch.Tensor}
    assert_close(*map(dense_grads, twins.models))


def tied_first(model, batch):
    (table(model, "films").square().sum() + loss(model, batch)).backward()


AFTER_ZERO_GRAD = {
    "nothing": lambda model, batch: None,
    "a penalty alone": lambda model, _: table(model, "films").sum().backward(),
    "a differentiable penalty": lambda model, _: (
        table(model, "films").square().sum().backward(create_graph=True)
    ),
    "a tied table": tied_first,
    "a table alone": lambda model, batch: (
        model.embedding_bags["tags"](batch.values()[None]).sum().backward()
    ),
    "a given gradient": lambda model, _: setattr(
        table(model, "users"), "grad", torch.ones_like(table(model, "users"))
    ),
    "none given": lambda model, _: setattr(table(model, "users"), "grad", None),
    "another type": lambda model, batch: tied_first(model.float(), batch),
}


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("action", AFTER_ZERO_GRAD)
@pytest.mark.parametrize("then_looks_up", [False, True])
def test_after_zero_grad_the_tables_have_no_gradient(pytorch, action, then_looks_up):
    twins, batch = Twins(pytorch.device), keyed_bags(pytorch.device)
    twins.step(batch)
    old_graph = loss(twins.ours, batch)

    def run(model, optimizer):
        optimizer.zero_grad()
        assert dense_grads(model) == [None] * 3
        AFTER_ZERO_GRAD[action](model, batch)
        if then_looks_up:
            loss(model, batch).backward()
        found = dense_grads(model)
        optimizer.step()
        return found

    twins.each(run)
    twins.step(batch)
    del old_graph
    assert {type(own) for own in twins.ours.parameters()} == {nn.Parameter}


def test_a_table_under_two_names_gets_both_gradients(pytorch):
    shared = nn.Parameter(torch.zeros(3, 1, device=pytorch.device))
    model = EmbeddingBagCollection({"a": shared, "b": shared}, mode="sum")
    optimizer = optim.SGD(model.parameters(), 1)
    for _ in range(2):
        model(
            KeyedBags(["a", "b"], pytorch.put([0, 2]), pytorch.put([0, 1, 2]))
        ).values().sum().backward()
    optimizer.step()
    assert shared.flatten().tolist() == [-2, 0, -2]


def in_another_grad(grad):
    holder = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    holder.grad = grad
    return lambda: holder.grad


@pytest.mark.parametrize("name", ["users", "tags"])
@pytest.mark.parametrize(
    "hold",
    [
        lambda grad: lambda: grad,
        lambda grad: grad.detach().detach,
        lambda grad: grad[1:].clone,
        in_another_grad,
    ],
)
def test_a_gradient_that_was_kept_keeps_its_value(pytorch, name, hold):
    twins = Twins(pytorch.device)
    twins.step(keyed_bags(pytorch.device))
    read = hold(table(twins.ours, name).grad)
    before = read().to_dense()
    twins.step(keyed_bags(pytorch.device, 1))
    assert torch.equal(read().to_dense(), before)


@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
def test_zero_grad_frees_the_output_gradient(pytorch, cleared_by):
    twins = Twins(pytorch.device, grouped=two_groups)
    for _ in range(2):
        twins.step(keyed_bags(pytorch.device))
        held = weakref.ref(table(twins.ours, "tags").grad._shared.lookups[0].grad_output)
        (twins.ours if cleared_by == "model" else twins.optimizers[0]).zero_grad()
        assert held() is None and dense_grads(twins.ours) == [None] * 3


EDITS = {
    "one dropped": lambda model: setattr(table(model, "films"), "grad", None),
    "one replaced": lambda model: setattr(
        table(model, "films"), "grad", table(model, "films").grad * 2
    ),
    "one scaled": lambda model: table(model, "films").grad.mul_(3).sum(),
    "one twice": lambda model: (
        torch._foreach_mul_([table(model, n).grad for n in ("tags", "films", "tags")], 2.0) and None
    ),
    "zeroed": lambda model: model.zero_grad(set_to_none=False),
    "our clipping": lambda model: clip_grad_norm_(model.parameters(), 0.5),
    "clipping of some": lambda model: clip_grad_norm_(table(model, "tags"), 0.5),
    "PyTorch's clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    "by the largest": lambda model: clip_grad_norm_(model.parameters(), 0.5, "inf"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_an_edit_between_backward_passes_counts(pytorch, edit, mode):
    twins = Twins(pytorch.device, mode)

    def run(model, optimizer):
        optimizer.zero_grad()
        found = []
        for seed in range(3):
            loss(model, keyed_bags(pytorch.device, seed)).backward()
            found += [EDITS[edit](model), dense_grads(model)] if seed > 0 else []
        optimizer.step()
        return found

    twins.each(run)
    twins.step(keyed_bags(pytorch.device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "widths", [(8, 64, 16), (3, 128, 50), (1, 2, 1100), (2048, 8, 520)], ids=str
)
def test_norms_of_a_whole_set_are_those_of_its_gradients(pytorch, dtype, widths):
    shapes = dict(zip(TABLES, zip((3, 4000, 300), widths, strict=True), strict=True))
    model = EmbeddingBagCollection(
        shapes, mode="mean", features=FEATURES, device=pytorch.device, dtype=dtype
    )
    tables, frozen = (
        list(model.parameters()),
        table(model, "tags").requires_grad_(dtype is not torch.float32),
    )
    optimizer = optim.SGD(tables, 0.1)
    ids = torch.cat([torch.randint(rows, (3000,)) for rows in (3, 4000, 4000, 300)])
    offsets = torch.arange(0, 12001, 30)
    out = model(
        KeyedBags(list(FEATURES), ids.to(pytorch.device), offsets.to(pytorch.device))
    ).values()
    out.backward(torch.randn_like(out))
    grads = [own.grad for own in tables if own is not frozen or own.requires_grad]
    expected = torch.stack([grad.to_dense(torch.float64).norm() for grad in grads]).float()
    first, second = (torch.stack(torch._foreach_norm(grads)) for _ in range(2))
    assert torch.equal(first, second)
    assert_close(first, expected, rtol=1e-5, atol=0)
    assert_close(clip_grad_norm_(tables, 0.25), expected.norm(), rtol=1e-5, atol=0)
    assert_close(nn.utils.get_total_norm(grads).item(), 0.25, rtol=1e-4, atol=0)
    optimizer.step()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_a_step_that_overflows(pytorch, is_weighted, unscales):
    twins = Twins(pytorch.device, grouped=two_groups)
    weights = torch.rand(50, device=pytorch.device) if is_weighted else None
    scalers = {model: torch.amp.GradScaler(pytorch.device) for model in twins.models}

    def run(model, optimizer):
        scaler = scalers[model]
        for seed, factor in enumerate([1, torch.inf, 1]):
            optimizer.zero_grad()
            scaler.scale(
                loss(model, keyed_bags(pytorch.device, seed, weights=weights)) * factor
            ).backward()
            if unscales:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), optimizer.state[table(model, "tags")]["step"].item()

    assert twins.each(run) == (2**15, 2)


@pytest.mark.parametrize("keys", [list(FEATURES), OTHER_KEYS])
def test_learned_weights_on_tables_of_several_modes_and_types(pytorch, keys):
    ours = collection(pytorch.device, {"users": "mean", "films": "sum", "tags": "mean"})
    ours.embedding_bags["films"].double()
    alone = cuembed.torch.convert(Separate(ours))
    weights = (torch.rand(50, device=pytorch.device) + 0.5).requires_grad_()
    batch = keyed_bags(pytorch.device, keys=keys, weights=weights)
    assert_close(*(torch.autograd.grad(loss(model, batch), weights) for model in (ours, alone)))


def test_other_keys_are_read_in_place_and_not_checked(pytorch):
    ours, batch = collection(pytorch.device), keyed_bags(pytorch.device, keys=OTHER_KEYS, nnz=600)
    expected, starts = Separate(ours)(batch), batch.offsets()[::5]
    batch.values()[starts[1] : starts[2]] = 1 << 40
    out = ours(batch).values()
    assert_close(out, expected)
    assert out.grad_fn.saved_tensors[0].data_ptr() == batch.values().data_ptr()
    batch.values()[starts[0]] = 99
    with pytest.raises(IndexError, match="of feature 3"):
        ours(batch)
        cuembed.synchronize()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_collection_is_left_out_of_a_graph_that_may_break(pytorch, fullgraph):
    keys, graphs = [f"t{number}" for number in range(2)], []
    ours = EmbeddingBagCollection(dict.fromkeys(keys, (5, 4)), mode="sum", device=pytorch.device)
    eager, offsets = copy.deepcopy(ours), torch.arange(3, device=pytorch.device)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda batch: loss(ours, batch),
        fullgraph=fullgraph,
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )
    for model, run in ((ours, compiled), (eager, lambda batch: loss(eager, batch))):
        optimizer = optim.SGD(model.parameters(), 0.1)
        run(KeyedBags(keys, offsets[1:] % 5, offsets)).backward()
        optimizer.step()
    assert_close(ours.state_dict(), eager.state_dict())
    assert any("sin" in code for code in graphs)
    assert any("set_lookup" in code for code in graphs) == fullgraph


def test_autograd_grad_runs_a_hook_that_came_after_forward(pytorch):
    twins, batch, grads = Twins(pytorch.device), keyed_bags(pytorch.device), []
    for model in twins.models:
        value = loss(model, batch) + loss(model, batch)
        table(model, "tags").register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        grads.append(torch.autograd.grad(value, table(model, "tags")))
    assert_close(*grads)
