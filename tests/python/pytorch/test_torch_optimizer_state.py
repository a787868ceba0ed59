"""A fused optimizer's state is there from the start, follows its table, and is never lost."""

import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.ops.batches import counting_table
from support.pytorch.stored_training import build, train
from support.runtime.memory import MB, memory_limit
from support.runtime.programs import run_python
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.testing import assert_close

from cuembed.torch import Embedding, EmbeddingBagCollection, optim

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DATA = Path(__file__).parents[1] / "data"


def assert_same_bits(first, second):
    assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0, check_device=False)


def by_torch_save(source, target, folder):
    file = io.BytesIO()
    torch.save([each.state_dict() for each in source], file)
    file.seek(0)
    for each, state in zip(target, torch.load(file, map_location="cpu"), strict=True):
        each.load_state_dict(state)


def directly(source, target, folder):
    for own, other in zip(target, source, strict=True):
        own.load_state_dict(other.state_dict())


def by_dcp(source, target, folder):
    dcp.save({"tables": source[0], "optimizer": source[1]}, checkpoint_id=folder)
    dcp.load({"tables": target[0], "optimizer": target[1]}, checkpoint_id=folder)


def by_get_state_dict(source, target, folder):
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair), strict=True)) for pair in (source, target)
    )
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])


ROUTES = [by_torch_save, directly, by_dcp, by_get_state_dict]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("order", ["abc", "bac", "cab"])
@pytest.mark.parametrize("kind", ["collection", "named modules", "cached", "a group each"])
def test_state_follows_its_tables_name(pytorch, kind, order, route, tmp_path):
    if kind == "a group each" and route is by_get_state_dict and order != "abc":
        pytest.skip("PyTorch matches the groups by position there")
    first, second = (build(pytorch.device, kind, own) for own in ("abc", order))
    train(*first, range(3))
    route(first, second, tmp_path)
    for pair in (first, second):
        train(*pair, [3, 4])
    assert_close(first[0].state_dict(), second[0].state_dict())


def by_pickle(source, target, folder):
    target[:] = pickle.loads(pickle.dumps(source))


@pytest.mark.parametrize(
    ("kind", "route"),
    [*(("collection", route) for route in (*ROUTES, by_pickle)), ("cached", by_torch_save)],
)
@pytest.mark.parametrize("rule", ["Ftrl", "RowwiseAdam"])
def test_other_rules_resume_with_the_same_bits(pytorch, rule, kind, route, tmp_path):
    first, second = (list(build(pytorch.device, own, rule=rule)) for own in ("collection", kind))
    train(*first, range(3))
    route(first, second, tmp_path)
    for pair in (first, second):
        train(*pair, [3, 4])
    assert_same_bits(first, second)


@pytest.mark.parametrize("kind", ["collection", "named modules", "cached"])
@pytest.mark.parametrize("lacking", [[1], [0, 1, 2]])
def test_a_table_that_a_state_dict_lacks_starts_at_the_loaded_initial_value(pytorch, kind, lacking):
    saved = build(pytorch.device, kind, rule="Ftrl", initial_accumulator_value=2)[1].state_dict()
    for position in lacking:
        del saved["state"][position]
    model, optimizer = build(pytorch.device, kind, rule="Ftrl")
    train(model, optimizer, [0])
    optimizer.load_state_dict(saved)
    states = optimizer.state_dict()["state"]
    assert len(states) == 3
    for state in states.values():
        assert state["step"] == 0 and (state["accumulator"] == 2).all()
        assert not state["linear"].any()


@pytest.mark.parametrize("way", ["cleared", "moved", "thawed", "added"])
def test_new_state_starts_at_the_initial_value(pytorch, way):
    table = Embedding(3, 2, device="cpu" if way == "moved" else pytorch.device)
    table.requires_grad_(way != "thawed")
    first = Embedding(3, 2) if way == "added" else table
    optimizer = optim.RowwiseAdagrad(first.parameters(), initial_accumulator_value=2)
    if way == "cleared":
        optimizer.state.clear()
    elif way == "added":
        optimizer.add_param_group({"params": table.weight})
    table.to(pytorch.device, torch.float64).requires_grad_()
    table(pytorch.put([1])).sum().backward()
    optimizer.step()
    assert optimizer.state[table.weight]["row_sum"].tolist() == [2, 3, 2]


@pytest.mark.parametrize("route", ["state_dict", "dcp", "get_state_dict"])
def test_an_adagrad_that_was_stored_before_it_had_a_decay_resumes(pytorch, route):
    straight, resumed = (build(pytorch.device, "collection", rule="Adagrad") for _ in range(2))
    train(*straight, range(5))
    folder = DATA / "adagrad_1"
    if route == "state_dict":
        for each, state in zip(resumed, torch.load(folder / "state_dicts.pt"), strict=True):
            each.load_state_dict(state)
    elif route == "dcp":
        dcp.load({"tables": resumed[0], "optimizer": resumed[1]}, checkpoint_id=folder / route)
    else:
        loaded = dict(zip("mo", get_state_dict(*resumed), strict=True))
        dcp.load(loaded, checkpoint_id=folder / route)
        set_state_dict(*resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    train(*resumed, [3, 4])
    assert_close(resumed[0].state_dict(), straight[0].state_dict())


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("is_frozen_at", ["save", "load"])
@pytest.mark.parametrize("rule", ["Adam", "Ftrl"])
def test_a_frozen_tables_state_is_neither_lost_nor_needed(
    pytorch, rule, route, is_frozen_at, tmp_path
):
    frozen = {"save": (["b"], []), "load": ([], ["b"])}[is_frozen_at]
    first, second = (build(pytorch.device, "collection", frozen=own, rule=rule) for own in frozen)
    train(*first, range(3))
    route(first, second, tmp_path)
    for pair in (first, second):
        pair[0].requires_grad_()
        train(*pair, [3, 4])
    assert_same_bits(first, second)


@pytest.mark.parametrize("is_flat", [False, True])
def test_set_state_dict_needs_no_state_for_a_table_that_was_frozen_late(pytorch, is_flat, tmp_path):
    """The first release stored none, even if the table was frozen after the optimizer was made."""
    first, second = (build(pytorch.device, "collection", frozen=own) for own in (["b"], []))
    second[0].embedding_bags["b"].requires_grad_(False)
    train(*first, range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
        for pair in (first, second)
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        *second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    for pair in (first, second):
        pair[0].requires_grad_()
        train(*pair, [3, 4])
    assert_same_bits(first, second)


@pytest.mark.parametrize("name", ["plain", "row_wise"])
def test_a_distributed_checkpoint_of_version_1_resumes(pytorch, name):
    straight, resumed = (build(pytorch.device, "collection", "bac") for _ in range(2))
    train(*straight, range(5))
    state = {"tables": resumed[0], "optimizer": resumed[1]}
    dcp.load(state, checkpoint_id=DATA / f"distributed_1_{name}")
    train(*resumed, [3, 4])
    assert_close(resumed[0].state_dict(), straight[0].state_dict())


def test_a_state_dict_of_version_1_resumes(pytorch):
    straight, resumed = (build(pytorch.device, "collection", "bac") for _ in range(2))
    train(*straight, range(5))
    for each, state in zip(resumed, torch.load(DATA / "state_dicts_1.pt"), strict=True):
        each.load_state_dict(state)
    train(*resumed, [3, 4])
    assert_close(resumed[0].state_dict(), straight[0].state_dict())


@pytest.mark.parametrize("kind", ["collection", "named modules"])
def test_state_exists_from_the_constructor_and_follows_the_model(pytorch, kind):
    model, optimizer = build("cpu", kind)
    for step in range(2):
        assert [own["step"] for own in optimizer.state.values()] == [step] * 3
        before = copy.deepcopy([optimizer.state[table] for table in model.parameters()])
        model.to(pytorch.device if step == 0 else "cpu", torch.float64)
        for table, earlier in zip(model.parameters(), before, strict=True):
            assert optimizer.state[table]["exp_avg"].device == table.device
            assert_close(optimizer.state[table], earlier, check_device=False)
        train(model, optimizer, [step])


def test_a_table_without_memory_or_a_gradient_has_no_state():
    tables = Embedding(3, 2, device="meta"), Embedding(3, 2).requires_grad_(False)
    assert optim.Adam([table.weight for table in tables]).state_dict()["state"] == {}


@pytest.mark.parametrize("route", [None, by_torch_save, by_dcp])
def test_momentum_outlasts_a_step_without_it(pytorch, route, tmp_path):
    def make():
        table = Embedding.from_pretrained(pytorch.put(counting_table()), freeze=False)
        return table, optim.SGD(table.parameters(), 1, momentum=0.5)

    pair = make()
    for momentum in (0.5, 0, 0.5):
        pair[1].param_groups[0]["momentum"] = momentum
        pair[1].zero_grad()
        pair[0](pytorch.put([5])).sum().backward()
        pair[1].step()
        if route:
            route(pair, pair := make(), tmp_path / str(id(pair)))
    assert pair[0].weight[5].tolist() == [2.5] * 4


def test_pytorchs_optimizer_counts_each_tables_steps_alone():
    model, optimizer = build("cpu", "collection")
    train(model, optimizer, [0])
    theirs = torch.optim.SparseAdam(model.parameters())
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for step in (2, 3):
        for table in model.parameters():
            table.grad = torch.ones_like(table).to_sparse(1)
        theirs.step()
        assert [int(own["step"]) for own in theirs.state.values()] == [step] * 3


def test_no_two_tensors_of_a_state_dict_share_a_storage(pytorch):
    state = build(pytorch.device, "collection")[1].state_dict()["state"]
    tensors = [tensor for own in state.values() for tensor in own.values()]
    assert [own.untyped_storage().nbytes() for own in tensors] == [own.nbytes for own in tensors]
    assert len({own.data_ptr() for own in tensors}) == len(tensors) == 9


@pytest.mark.parametrize("seed", [0, 5])
def test_resuming_makes_no_copy_of_the_state(pytorch, seed):
    def make(seed):
        tables = {name: pytorch.zeros((1 << 17, 128), "float32") for name in "ab"}
        model = EmbeddingBagCollection(tables, mode="sum")
        return model, optim.Adam(model.parameters(), seed=seed)

    saved, (model, optimizer) = make(seed)[1].state_dict(), make(0)
    saved["state"][1]["exp_avg"].fill_(1)
    with memory_limit(pytorch, 60 * MB):
        optimizer.load_state_dict(saved)
        train(model, optimizer, [0])
    assert optimizer.state_dict()["state"][1]["exp_avg"][-1, -1] == 1


@pytest.mark.parametrize("way", ["clear", "replace", "edit"])
def test_the_users_changes_to_the_state_count(pytorch, way):
    changed, fresh = (build(pytorch.device, "collection") for _ in range(2))
    train(*changed, [0])
    fresh[0].load_state_dict(changed[0].state_dict())
    if way == "clear":
        changed[1].state.clear()
    for state in changed[1].state.values():
        for name, own in state.items():
            state[name] = own.zero_() if way == "edit" else torch.zeros_like(own)
    for pair in (changed, fresh):
        train(*pair, [1])
    assert_same_bits(changed, fresh)


def test_a_rate_that_is_a_tensor_stays_the_one_that_graphs_read(pytorch):
    table, rate = Embedding(3, 2, device=pytorch.device), pytorch.put(0.5)
    optimizer = optim.SGD(table.parameters(), rate)
    optimizer.load_state_dict(optim.SGD(table.parameters(), 0.25).state_dict())
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.25


def test_a_refused_state_dict_changes_nothing():
    first, second = (build("cpu", "collection") for _ in range(2))
    for pair in (first, second):
        train(*pair, [0])
    saved = pickle.loads(pickle.dumps(first[1].state_dict()))
    saved["state"][0]["exp_avg"].fill_(9)
    saved["state"][2]["exp_avg"] = torch.zeros(1, 1)
    with pytest.raises(ValueError, match="a table's state is"):
        first[1].load_state_dict(saved)
    for pair in (first, second):
        train(*pair, [1])
    assert_same_bits(first, second)


def test_a_group_that_is_added_later_gets_its_state():
    tables = nn.ModuleList(Embedding(3, 2) for _ in range(2))
    optimizer = optim.Adagrad(tables[0].parameters())
    with pytest.raises(ValueError, match="contiguous rows"):
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(3, 2).T)})
    optimizer.add_param_group({"params": tables[1].weight})
    assert list(optimizer.state_dict()["state"]) == [0, 1]


@pytest.mark.parametrize("kind", ["collection", "named modules"])
@pytest.mark.parametrize("survivor", [0, 1, 2])
def test_tables_stay_fused_until_their_last_optimizer_is_gone(pytorch, kind, survivor):
    model = build(pytorch.device, kind)[0]
    optimizers = [optim.Adam(model.parameters(), 0.1, eps=0.01) for _ in range(3)]
    optimizer, alone = optimizers[survivor], build(pytorch.device, kind)
    del optimizers
    gc.collect()
    for pair in ((model, optimizer), alone):
        train(*pair, [0, 1])
    assert_same_bits([model], alone)
    assert all("queued" in repr(table.grad) for table in model.parameters())
    del optimizer
    gc.collect()
    train(model, torch.optim.SGD(model.parameters()), [2])
    assert all(type(table.grad) is torch.Tensor for table in model.parameters())


def test_the_state_of_every_optimizer_follows_the_model(pytorch):
    table = Embedding(3, 2)
    optimizers = [optim.Adagrad(table.parameters()) for _ in range(2)]
    before = [own.state[table.weight]["sum"] for own in optimizers]
    table.to(pytorch.device, torch.float64)
    for own, earlier in zip(optimizers, before, strict=True):
        assert own.state[table.weight]["sum"] is not earlier
        assert own.state[table.weight]["sum"].device == table.weight.device


def test_a_compiled_backward_needs_only_one_of_the_optimizers(pytorch):
    table = Embedding.from_pretrained(pytorch.zeros((3, 2), "float32"), freeze=False)
    first, second = (optim.SGD(table.parameters(), 1) for _ in range(2))
    out = torch.compile(table, backend="aot_eager", fullgraph=True)(pytorch.put([1]))
    del second
    gc.collect()
    out.sum().backward()
    first.step()
    assert table.weight[:, 0].tolist() == [0, -1, 0]


@pytest.mark.parametrize("change", [torch.clone, torch.Tensor.cpu, lambda values: 2 * values])
@pytest.mark.parametrize(
    "put", [lambda own, x: setattr(own, "data", x), lambda own, x: own.set_(x)]
)
def test_state_whose_data_is_replaced_stays_the_state(pytorch, change, put):
    results, ids = [], pytorch.put([1, 2])
    for kind in (optim.Adagrad, torch.optim.Adagrad):
        table = Embedding.from_pretrained(torch.ones(3, 2, device=pytorch.device), freeze=False)
        optimizer = kind(table.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
            for own in optimizer.state[table.weight].values() if step == 1 else ():
                put(own, change(own.data).to(own.device))
        results.append((table.state_dict(), optimizer.state_dict()["state"]))
    assert_close(*results, check_device=False, check_dtype=False)


def test_a_step_count_is_formatted_as_a_number():
    table = Embedding(3, 2)
    step = optim.Adam(table.parameters()).state[table.weight]["step"]
    assert f"{step} {step:03d}" == "0 000"


def test_state_is_not_moved_to_shared_memory():
    table = Embedding(3, 2)
    optimizer = optim.Adagrad(table.parameters())
    for own in optimizer.state[table.weight].values():
        with pytest.raises(TypeError, match="an optimizer of its own"):
            own.share_memory_()
        ForkingPickler.loads(ForkingPickler.dumps(own))
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    assert (state["step"].item(), state["sum"][:, 0].tolist()) == (1, [0, 1, 0])
    assert {type(own) for own in state.values()} == {torch.Tensor}


def test_a_distributed_checkpoint_may_be_imported_after_the_state_dicts_are_made(tmp_path):
    code = """
import sys, torch, cuembed, cuembed.torch
saved, new = (
    cuembed.torch.Embedding.from_pretrained(cuembed.DynamicTable(2), freeze=False) for _ in range(2)
)
saved(torch.tensor([5, 7]))
source, target = saved.state_dict(), new.state_dict()
assert "torch.distributed.checkpoint" not in sys.modules
import torch.distributed.checkpoint as dcp
dcp.save(source, checkpoint_id=sys.argv[1])
dcp.load(target, checkpoint_id=sys.argv[1])
print(target["weight.ids"].tolist())
"""
    assert run_python("-W", "ignore", "-c", code, str(tmp_path)) == "[5, 7]\n"


def test_groups_that_share_a_tensor_for_their_rate_load_their_own(pytorch):
    tables = [nn.Parameter(torch.ones(3, 2, device=pytorch.device)) for _ in range(3)]
    rates, shared = [0.5, 0.25, 0.5], torch.ones((), device=pytorch.device)
    saved = optim.SGD([{"params": own, "lr": lr} for own, lr in zip(tables, rates, strict=True)])
    optimizer = optim.SGD([{"params": own} for own in tables], shared)
    optimizer.load_state_dict(saved.state_dict())
    assert [float(group["lr"]) for group in optimizer.param_groups] == rates
    assert [group["lr"] is shared for group in optimizer.param_groups] == [True, False, True]
