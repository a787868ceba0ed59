"""`Combined`, against its optimizers used one by one, and tables that are resized."""

import copy
import os
import pickle
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from support.pytorch.torch_models import batch, collection, keyed_bags, loss, twins  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.optim.lr_scheduler import OneCycleLR  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cuembed  # noqa: E402
from cuembed.torch import Embedding, EmbeddingBagCollection, optim  # noqa: E402
from cuembed.torch.optim import Combined, split_parameters  # noqa: E402

EXACT = {"rtol": 0, "atol": 0}


def pair(model):
    tables, others = split_parameters(model)
    return optim.Adam(tables, lr=0.1), torch.optim.AdamW(others, lr=0.01)


def new(device):
    model = twins(device)[1]
    return model, Combined(*pair(model))


def train(model, optimizers, seeds, schedulers=()):
    for seed in seeds:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss(model, batch(next(model.parameters()).device, seed)).backward()
        for own in (*optimizers, *schedulers):
            own.step()


def test_split_parameters():
    cached = Embedding.from_pretrained(cuembed.CachedTable(torch.ones(50, 4), 32, device="cpu"))
    model = nn.Sequential(nn.Linear(4, 5), nn.Embedding(5, 4), collection("cpu"), cached)
    model[0].weight = model[1].weight
    tables, others = split_parameters(model)
    expected = [model[1].weight, *model[2].parameters(), cached.weight]
    assert list(map(id, tables)) == list(map(id, expected))
    assert list(map(id, others)) == [id(model[0].bias)]


def test_it_steps_and_is_scheduled_as_its_optimizers_are(pytorch):
    (ours, combined), theirs = new(pytorch.device), twins(pytorch.device)[1]
    apart = pair(theirs)
    schedulers = [OneCycleLR(own, own.defaults["lr"], total_steps=10) for own in apart]
    train(theirs, apart, range(5), schedulers)
    scheduler = OneCycleLR(combined, [0.1, 0.01], total_steps=10)
    train(ours, [combined], range(2), [scheduler])
    # This replaces the groups that the scheduler has seen so far.
    combined.load_state_dict(combined.state_dict())
    train(ours, [combined], range(2, 5), [scheduler])
    assert_close(ours.state_dict(), theirs.state_dict(), **EXACT)
    assert combined.state[ours.gate] is combined.optimizers[1].state[ours.gate]
    assert set(combined.state) == set(ours.parameters())


def by_file(model, optimizer, fresh, folder):
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "both.pt")
    for own, state in zip(fresh, torch.load(folder / "both.pt"), strict=True):
        own.load_state_dict(state)
    return fresh


def by_pickle(model, optimizer, fresh, folder):
    return pickle.loads(pickle.dumps((model, optimizer)))


def by_checkpoint(model, optimizer, fresh, folder):
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    dcp.load({"model": fresh[0], "optimizer": fresh[1]}, checkpoint_id=folder)
    return fresh


def by_names(model, optimizer, fresh, folder):
    keys = "model_state_dict", "optim_state_dict"
    dcp.save(dict(zip(keys, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    dcp.load(states := dict(zip(keys, get_state_dict(*fresh), strict=True)), checkpoint_id=folder)
    set_state_dict(*fresh, **states)
    return fresh


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("resume", [by_file, by_pickle, by_checkpoint, by_names])
def test_a_resumed_run_has_the_same_bits(pytorch, resume, tmp_path):
    model, optimizer = new(pytorch.device)
    train(model, [optimizer], range(3))
    resumed, its_optimizer = resume(model, optimizer, new(pytorch.device), tmp_path)
    train(model, [optimizer], range(3, 6))
    train(resumed, [its_optimizer], range(3, 6))
    assert_close(resumed.state_dict(), model.state_dict(), **EXACT)


def test_state_follows_names_in_an_optimizer_that_is_not_the_first():
    def make(names):
        tables = EmbeddingBagCollection(dict.fromkeys(names, (5, 2)), mode="sum")
        dense = torch.optim.SGD(nn.Linear(1, 1).parameters())
        return tables.embedding_bags, Combined(dense, optim.Adagrad(tables.parameters())), tables

    (bags, saved, _), (other_bags, loaded, _) = kept = make("ab"), make("ba")
    saved.state[bags["a"].weight]["sum"].fill_(7)
    loaded.load_state_dict(saved.state_dict())
    sums = [loaded.state[other_bags[name].weight]["sum"].unique().item() for name in "ab"]
    assert sums == [7, 0] and kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_anywhere_skips_every_optimizer(pytorch, dtype):
    table = Embedding.from_pretrained(torch.zeros(4, 2, dtype=dtype, device=pytorch.device), False)
    bias = nn.Parameter(torch.zeros(2, device=pytorch.device))
    optimizer = Combined(optim.SGD(table.parameters(), lr=1), torch.optim.SGD([bias], lr=1))
    scaler = torch.amp.GradScaler(bias.device.type, init_scale=64)
    for of_table, of_bias in [(torch.inf, 1), (1, torch.inf), (2, 3)]:
        optimizer.zero_grad()
        rows = table(torch.tensor([1], device=bias.device)).float()
        scaler.scale((of_table * rows + of_bias * bias).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (table.weight[:, 0].tolist(), bias.tolist()) == ([0, -2, 0, 0], [-3, -3])
    assert scaler.get_scale() == 16


def test_a_scaled_and_clipped_step_is_the_unscaled_one(pytorch):
    (ours, combined), (theirs, plain) = new(pytorch.device), new(pytorch.device)
    scaler = torch.amp.GradScaler(ours.gate.device.type, init_scale=64)
    scaler.scale(loss(ours, batch(pytorch.device))).backward()
    scaler.unscale_(combined)
    loss(theirs, batch(pytorch.device)).backward()
    assert_close(*(nn.utils.clip_grad_norm_(own.parameters(), 0.5) for own in (ours, theirs)))
    scaler.step(combined)
    plain.step()
    assert_close(combined.state_dict()["state"], plain.state_dict()["state"])


def test_a_closure_and_hooks_run_once():
    (model, optimizer), calls = new("cpu"), []
    for when in ("step_post", "state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{when}_hook")(lambda *_, when=when: calls.append(when))
    assert optimizer.step(lambda: calls.append("closure") or 5) == 5
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["closure", "step_post", "state_dict_pre", "load_state_dict_post"]
    assert optimizer.state.get(model.gate) is None


def test_refusals():
    first, second = (nn.Parameter(torch.ones(3, 2)) for _ in range(2))
    fused, plain = optim.SGD([first]), torch.optim.SGD([second])
    with pytest.raises(ValueError, match=r"\(3, 2\) is in two optimizers"):
        Combined(fused, torch.optim.SGD([second, first]))
    with pytest.raises(TypeError, match="got a list"):
        Combined([fused, plain])
    with pytest.raises(ValueError, match="order in which they were saved"):
        Combined(plain, fused).load_state_dict(Combined(fused, plain).state_dict())
    with pytest.raises(ValueError, match="number of parameter groups"):
        Combined(fused, plain).load_state_dict(fused.state_dict())
    with pytest.raises(TypeError, match="add the group to"):
        Combined(fused).add_param_group({"params": [second]})


@pytest.mark.parametrize("rows", [40, 20])
@pytest.mark.parametrize("rule", [optim.Adam, optim.RowwiseAdagrad, optim.Ftrl])
def test_a_resized_table_trains_as_if_it_had_always_had_that_size(pytorch, rule, rows):
    device = pytorch.device
    resized, always = collection(device), collection(device)
    start = torch.randn(40, 4, device=device)
    table, whole = (own.embedding_bags["users"].weight for own in (resized, always))
    table.data, whole.data = start[:30].clone(), start.clone()
    optimizers = [rule(own.parameters(), lr=0.1) for own in (resized, always)]
    for step in range(4):
        if step == 2:
            table.data = torch.cat([table.data, start[30:]])[:rows]
        bags = keyed_bags(device, step)
        users = bags.values()[: bags.length_per_key()[0]]
        users.copy_(users if step < 2 else (users + 15) % rows)
        for tables, optimizer in zip((resized, always), optimizers, strict=True):
            optimizer.zero_grad()
            tables(bags).values().square().sum().backward()
            optimizer.step()
    assert_close(table, whole[:rows], **EXACT)
    expected = {k: v[:rows] if v.dim() else v for k, v in optimizers[1].state[whole].items()}
    assert_close(optimizers[0].state[table], expected, **EXACT)


@pytest.mark.parametrize("rows", [3, 8])
def test_a_run_resumes_in_a_table_that_was_resized_after_its_optimizer_was_made(pytorch, rows):
    trained, resized = (Embedding(size, 2, device=pytorch.device) for size in (rows, 5))
    earlier, optimizer = (optim.Adam(own.parameters()) for own in (trained, resized))
    trained(torch.arange(rows, device=pytorch.device)).sum().backward()
    earlier.step()
    resized.weight.data = trained.weight.detach().clone()
    optimizer.load_state_dict(earlier.state_dict())
    assert_close(optimizer.state_dict()["state"], earlier.state_dict()["state"], **EXACT)


@pytest.mark.parametrize(("width", "new_width"), [(1, 3), (3, 1), (2, 3)])
def test_state_does_not_follow_a_change_of_width(pytorch, width, new_width):
    rows, ids = Embedding(5, width, device=pytorch.device), torch.tensor([1], device=pytorch.device)
    optimizer = optim.Adagrad(rows.parameters(), lr=1)
    rows.weight.data = torch.zeros(5, new_width, device=pytorch.device)
    rows(ids).sum().backward()
    with pytest.raises(ValueError, match="change of width"):
        optimizer.step()
    assert not rows.weight.any()
    del optimizer.state[rows.weight]
    optimizer.step()
    assert rows.weight[1].tolist() == pytest.approx([-1] * new_width)


def test_a_state_that_the_fused_optimizer_refuses_leaves_the_others_alone():
    model = twins("cpu")[1]
    tables, others = split_parameters(model)
    earlier = Combined(torch.optim.Adam(others), optim.Adam(tables))
    train(model, [earlier], [0])
    optimizer = Combined(dense := torch.optim.Adam(others), optim.Adagrad(tables))
    with pytest.raises(ValueError, match="Adagrad expects"):
        optimizer.load_state_dict(earlier.state_dict())
    assert not dense.state


def gpt2(tied):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    special = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": tied}
    return cuembed.torch.convert(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **special))
    )


@pytest.mark.parametrize("tied", [False, True])
def test_resize_token_embeddings(pytorch, tied):
    model = gpt2(tied).to(pytorch.device)
    optimizer = optim.Adam(split_parameters(model)[0], lr=0.1)

    def step(tokens):
        tokens = torch.tensor([tokens], device=pytorch.device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        model.zero_grad()

    step([1, 2, 3])
    table = model.get_input_embeddings().weight
    before = copy.deepcopy(optimizer.state[table]["exp_avg"])
    model.resize_token_embeddings(33, mean_resizing=False)
    after = optimizer.state_dict()["state"][0]["exp_avg"]
    assert before.any() and after[:30].equal(before) and not after[30:].any()
    new_row = table[32].clone()
    step([32, 2, 3])
    assert not table[32].equal(new_row) and optimizer.state[table]["step"] == 2


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("tied", [False, True])
@mock.patch.dict(os.environ)  # Accelerate keeps its settings there.
def test_hugging_faces_trainer(pytorch, tied, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    tokens = (torch.arange(32)[:, None] + torch.arange(8)) % 30
    arguments = transformers.TrainingArguments(
        tmp_path,
        **{"max_steps": 8, "save_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1},
        **{"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "warmup_steps": 2},
        **{"use_cpu": not pytorch.on_gpu, "bf16": True},
        **{"report_to": [], "disable_tqdm": True},
    )

    def run(checkpoint=None):
        model = gpt2(tied)
        optimizer = Combined(*pair(model))
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = transformers.Trainer(model, arguments, None, data, optimizers=(optimizer, None))
        trainer.train(checkpoint)
        assert [group["lr"] for group in optimizer.param_groups] == [0, 0]
        return model.state_dict(), [own for own in trainer.state.log_history if "loss" in own]

    straight, log = run()
    assert log[-1]["loss"] < log[0]["loss"] - 0.1 and min(own["grad_norm"] for own in log) > 0.1
    assert_close(run(str(tmp_path / "checkpoint-4"))[0], straight, **EXACT)


def test_a_change_of_the_list_of_groups_is_refused():
    table, bias = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(2))
    groups = optim.Combined(optim.SGD([table]), torch.optim.SGD([bias])).param_groups
    for change in (groups.pop, groups.clear, lambda: groups.append({"params": []})):
        with pytest.raises(TypeError, match="one of `optimizers`"):
            change()
    with pytest.raises(TypeError, match="one of `optimizers`"):
        groups[0] = groups[0] | {"lr": 1}
    assert type(copy.deepcopy(groups)) is list


@pytest.mark.parametrize("is_combined", [False, True])
@pytest.mark.parametrize("hook", [None, "register_step_pre_hook", "register_step_post_hook"])
def test_a_scaled_step_that_raises_leaves_no_scale_behind(pytorch, is_combined, hook):
    table = nn.Parameter(torch.ones(3, 2, dtype=torch.float16, device=pytorch.device))
    optimizer = optim.Combined(optim.SGD([table])) if is_combined else optim.SGD([table])
    scaler, group = torch.amp.GradScaler(pytorch.device, init_scale=64), optimizer.param_groups[0]

    def step(lr):
        optimizer.zero_grad()
        group["lr"] = lr
        scaler.scale(cuembed.torch.embedding(pytorch.put([1]), table).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    def refuse(*_):
        if group["lr"] == 0:
            raise ValueError("lr is 0")

    if hook:
        getattr(optimizer, hook)(refuse)
    with pytest.raises(ValueError, match="lr"):
        step(0.0 if hook else -1.0)
    step(0.5)
    assert table[:, 0].tolist() == [1, 0.5, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_one_without_a_fused_optimizer_resumes_from_a_distributed_checkpoint(tmp_path):
    layer = nn.Linear(2, 2)
    first, second = (
        optim.Combined(torch.optim.Adam([layer.weight]), torch.optim.SGD([layer.bias], 0.1, 0.9))
        for _ in range(2)
    )
    layer(torch.ones(2)).sum().backward()
    first.step()
    dcp.save({"optimizer": first}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": second}, checkpoint_id=tmp_path)
    assert_close(second.state_dict()["state"], first.state_dict()["state"])
