"""Dynamic tables in state dicts, pickles and moved modules. Training goes on with the same bits."""

import copy
import io
import operator
import tempfile

import pytest
import torch
from support.pytorch.dynamic_models import (
    WIDTH,
    assert_like_plain,
    assert_same_bits,
    dynamic_model,
    new_table,
    optimizer_for,
    train,
    twins,
)
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct

OPTIONS = {
    "growing": {},
    "evicting": {
        "dtype": "bfloat16",
        "admission_counters": 256,
        "admit_after": 2,
        "max_rows": 16,
        "evict": "lfu",
    },
}


def stored(objects, **options):
    file = io.BytesIO()
    torch.save(objects, file)
    file.seek(0)
    return torch.load(file, **options)


def by_state_dicts(saved, new, _):
    for own, state in zip(new, stored([own.state_dict() for own in saved]), strict=True):
        own.load_state_dict(state)
    return new


def optimizer_first(saved, new, path):
    return by_state_dicts(saved[::-1], new[::-1], path)[::-1]


def by_safetensors(saved, new, path):
    files = pytest.importorskip("safetensors.torch")
    files.save_model(saved[0], path)
    files.load_model(new[0], path)
    new[1].load_state_dict(saved[1].state_dict())
    return new


def by_cuembeds_file(saved, new, path):
    cuembed.save(path, *saved)
    cuembed.load(path, *new)
    new[0].gate.data.copy_(saved[0].gate)
    return new


def by_distributed_checkpoint(saved, new, path):
    from torch.distributed import checkpoint

    checkpoint.save(dict(zip("ab", saved, strict=True)), checkpoint_id=path)
    checkpoint.load(dict(zip("ab", new, strict=True)), checkpoint_id=path)
    return new


def by_get_state_dict(saved, new, path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_state_dict,
        set_state_dict,
    )

    checkpoint.save(dict(zip("ab", get_state_dict(*saved), strict=True)), checkpoint_id=path)
    states = dict(zip("ab", get_state_dict(*new), strict=True))
    checkpoint.load(states, checkpoint_id=path)
    # The dense layer's SGD has no state, which a strict load would miss.
    options = StateDictOptions(strict=False)
    set_state_dict(
        *new, model_state_dict=states["a"], optim_state_dict=states["b"], options=options
    )
    return new


def by_full_state_dict(saved, new, _):
    from torch.distributed.checkpoint import state_dict as api

    options = api.StateDictOptions(full_state_dict=True, strict=False)
    model, optimizer = copy.deepcopy(api.get_state_dict(*saved, options=options))
    api.set_state_dict(*new, model_state_dict=model, optim_state_dict=optimizer, options=options)
    return new


def by_pickle(saved, *_):
    return stored(saved, weights_only=False)


def by_deepcopy(saved, *_):
    return copy.deepcopy(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "resume",
    [
        *(by_state_dicts, optimizer_first, by_safetensors, by_cuembeds_file),
        *(by_distributed_checkpoint, by_get_state_dict, by_full_state_dict),
        *(by_pickle, by_deepcopy),
    ],
)
def test_training_resumes_with_the_same_bits(pytorch, resume, options, tmp_path):
    def start(seeds):
        model = dynamic_model(pytorch.device, **OPTIONS[options])
        optimizer = optimizer_for(model, "RowwiseAdam")
        train(model, optimizer, pytorch.device, seeds)
        return model, optimizer

    straight = start(range(4))
    resumed = resume(straight, start([] if options == "growing" else [8, 9]), tmp_path / "file")
    for model, optimizer in (straight, resumed):
        train(model, optimizer, pytorch.device, range(4, 7))
    assert_same_bits(resumed[0], straight[0])
    assert_same_bits(resumed[1], straight[1])


def step(module, optimizer, ids):
    optimizer.zero_grad()
    module(ids).sum().backward()
    optimizer.step()


def stepped(target, ids):
    module = ct.Embedding.from_pretrained(new_table(target.device), freeze=False)
    optimizer = ct.optim.Adagrad(module.parameters(), lr=1, initial_accumulator_value=0.5)
    step(module, optimizer, target.put(ids))
    return module, optimizer


def sums_by_id(optimizer):
    state = optimizer.state_dict()["state"][0]
    return dict(zip(state["ids"].tolist(), state["sum"][:, 0].tolist(), strict=True))


def test_state_dicts_list_the_ids_in_ascending_order(pytorch):
    module, optimizer = stepped(pytorch, [9, -4, 9])
    state = module.state_dict()
    assert state["weight.ids"].tolist() == [-4, 9]
    assert state["weight.rows"].equal(module(state["weight.ids"]))
    assert sums_by_id(optimizer) == {-4: 1.5, 9: 4.5}


def test_ids_and_rows_are_enough_and_the_ids_that_stay_keep_their_state(pytorch):
    module, optimizer = stepped(pytorch, [9, -4, 9])
    given = {"weight.ids": torch.tensor([2, 9, 11]), "weight.rows": torch.ones(3, WIDTH).half()}
    module.load_state_dict(given)
    assert module.eval()(pytorch.put([-4, 2, 9]))[:, 0].tolist() == [0, 1, 1]
    assert sums_by_id(optimizer) == {-4: 1.5, 2: 0.5, 9: 4.5, 11: 0.5}
    optimizer.zero_grad()
    optimizer.step()
    assert sums_by_id(optimizer) == {2: 0.5, 9: 4.5, 11: 0.5}


@pytest.mark.parametrize("between", ["nothing", "a load", "a lookup", "a move", "a pickle"])
def test_loaded_state_waits_for_its_ids(pytorch, between):
    saved, (module, optimizer) = stepped(pytorch, [9, -4, 9]), stepped(pytorch, [3, 9])
    given = saved[1].state_dict()
    optimizer.load_state_dict(given)
    given["state"][0]["sum"].zero_()
    assert sums_by_id(optimizer) == {-4: 1.5, 3: 0.5, 9: 4.5}
    if between == "a load":
        module.load_state_dict(module.state_dict())
    elif between == "a lookup":
        module(pytorch.put([-4]))
    elif between == "a move":
        module.double()
    elif between == "a pickle":
        module, optimizer = stored((module, optimizer), weights_only=False)
    module.load_state_dict(saved[0].state_dict())
    assert_same_bits(optimizer, saved[1])


def with_older_weights(target):
    """The older weights lack id 2, whose sum is 4.5."""
    module, optimizer = stepped(target, [9])
    older = copy.deepcopy(module)
    for _ in range(4):
        step(module, optimizer, target.put([2, 9]))
    return module, optimizer, older


def through_a_file(own, other, optimizer=None):
    with tempfile.TemporaryDirectory() as folder:
        cuembed.save(f"{folder}/file", other)
        cuembed.load(f"{folder}/file", own, optimizer, partial=True)


WRITES = {
    "cuembed.load": through_a_file,
    "cuembed.load of the table": lambda own, other: through_a_file(
        own.weight.table, other.weight.table
    ),
    "load_state_dict": lambda own, other: own.load_state_dict(other.state_dict()),
    "data.copy_": lambda own, other: own.weight.data.copy_(other.weight.data),
    "data =": lambda own, other: setattr(own.weight, "data", other.weight.data),
    "another module": lambda own, other: ct.Embedding.from_pretrained(
        own.weight.table
    ).load_state_dict(other.state_dict()),
}


@pytest.mark.parametrize("write", WRITES)
def test_state_outlasts_a_swap_of_the_weights(pytorch, write):
    module, optimizer, older = with_older_weights(pytorch)
    for weights in (older, copy.deepcopy(module)):
        WRITES[write](module, weights)
        assert sums_by_id(optimizer) == {2: 4.5, 9: 5.5}
    step(module, optimizer, pytorch.put([2]))
    assert sums_by_id(optimizer) == {2: 5.5, 9: 5.5}


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("a step", {2: 0.5, 9: 6.5}),
        ("a step that admits it", {2: 1.5, 9: 5.5}),
        ("another state", {2: 0.5, 9: 1.5}),
        ("no state", {2: 0.5, 9: 0.5}),
    ],
)
def test_a_dropped_id_starts_afresh_after(pytorch, then, expected):
    module, optimizer, older = with_older_weights(pytorch)
    current = module.state_dict()
    module.load_state_dict(older.state_dict())
    if then == "another state":
        optimizer.load_state_dict(stepped(pytorch, [9])[1].state_dict())
    elif then == "no state":
        optimizer.state.clear()
    else:
        step(module, optimizer, pytorch.put([9 if then == "a step" else 2]))
    module.load_state_dict(current)
    assert sums_by_id(optimizer) == expected


def test_a_file_without_state_leaves_that_of_the_given_optimizer(pytorch):
    module, optimizer, _ = with_older_weights(pytorch)
    through_a_file(module, module, optimizer)
    assert sums_by_id(optimizer) == {2: 4.5, 9: 5.5}


def test_a_file_with_state_frees_what_waits(pytorch, tmp_path):
    module, optimizer, older = with_older_weights(pytorch)
    module.load_state_dict(older.state_dict())
    cuembed.save(tmp_path / "file", *stepped(pytorch, [9]))
    cuembed.load(tmp_path / "file", module, optimizer)
    assert sums_by_id(optimizer) == {9: 1.5}


def test_waiting_state_does_not_replace_newer_state(pytorch, tmp_path):
    module, optimizer, older = with_older_weights(pytorch)
    module.load_state_dict(older.state_dict())
    cuembed.save(tmp_path / "file", *stepped(pytorch, [2, 9]))
    cuembed.load(tmp_path / "file", module, optimizer)
    module.load_state_dict(module.state_dict())
    assert sums_by_id(optimizer) == {2: 1.5, 9: 1.5}


def test_every_optimizer_of_a_table_keeps_its_state(pytorch):
    module, first = stepped(pytorch, [9])
    other = ct.Embedding.from_pretrained(module.weight.table, freeze=False)
    second, third = (ct.optim.Adagrad(own.parameters(), lr=1) for own in (module, other))
    step(module, second, pytorch.put([9, 9]))
    step(other, third, pytorch.put([9, 9, 9]))
    for change in (lambda: None, module.double, other.double):
        change()
        module.load_state_dict(module.state_dict())
    assert list(map(sums_by_id, (first, second, third))) == [{9: 1.5}, {9: 4}, {9: 9}]


def test_averaging_weights_is_refused_with_advice(pytorch):
    module = stepped(pytorch, [9])[0]
    averaged, weight = torch.optim.swa_utils.AveragedModel(module), module.weight.detach()
    averaged.update_parameters(module)
    for call in (
        lambda: averaged.update_parameters(module),
        lambda: 0.5 * weight,
        lambda: pytorch.put([1.0]) - weight,
        lambda: operator.imul(weight, 0.5),
        lambda: weight > 0,
    ):
        with pytest.raises(TypeError, match="no fixed numbers"):
            call()


@pytest.mark.parametrize(
    "given",
    [
        {"weight.ids": torch.tensor([2])},
        {"weight.ids": torch.tensor([2]), "weight.rows": torch.ones(1, WIDTH + 1)},
        {"weight.ids": torch.tensor([2, 2]), "weight.rows": torch.ones(2, WIDTH)},
        {"weight": torch.ones(3, WIDTH)},
    ],
    ids=["no rows", "too wide", "an id twice", "a plain table"],
)
def test_a_refused_state_dict_changes_nothing(pytorch, given):
    (module, optimizer), (other, others) = stepped(pytorch, [9]), stepped(pytorch, [9])
    with pytest.raises(RuntimeError, match="weight"):
        module.load_state_dict(given, strict=False)
    assert_same_bits(module, other)
    assert_same_bits(optimizer, others)


def test_state_follows_a_change_of_rule_and_of_groups(pytorch):
    models = twins(pytorch.device)
    for model in models:
        tables = ct.optim.split_parameters(model)[0]
        optimizer = ct.optim.SGD(tables[:-3], lr=0.1, momentum=0.5)
        others = ct.optim.SGD(tables[-3:], lr=0)
        for seed, momentum in enumerate([0.5, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, pytorch.device, [seed])
        del others
        optimizer.add_param_group({"params": tables[-3:]})
        train(model, optimizer, pytorch.device, [3, 4])
    assert_like_plain(*models)


def test_a_table_and_its_state_move_with_the_module(pytorch):
    models = twins("cpu")
    table = models[0].tokens.weight.table
    for model in models:
        optimizer = optimizer_for(model)
        train(model, optimizer, "cpu", [0, 1])
        train(model.to(pytorch.device, torch.float64), optimizer, pytorch.device, [2, 3])
    assert_like_plain(*models)
    assert models[0].tokens.weight.table is table
    assert (table.device[:3], table.dtype) == (pytorch.device[:3], "float64")


def test_what_was_made_on_a_table_refuses_its_old_rows_after_a_move(pytorch):
    table, ids = new_table("cpu"), torch.tensor([5])
    tables, optimizer = cuembed.TableSet([table], mode="sum"), cuembed.optim.SGD(table, lr=1)
    collection = ct.EmbeddingBagCollection({"a": table}, mode="sum")
    bags = ct.KeyedBags.from_dict({"a": [5]})
    collection(bags)
    out, t = cuembed.forward(table, ids, mode="concat", return_transpose=True)
    ct.Embedding.from_pretrained(table).to(pytorch.device, torch.float64)
    for call in (
        lambda: tables.forward(ids.view(1, 1, 1)),
        lambda: optimizer.step(torch.ones_like(out), t),
        lambda: collection(bags),
    ):
        with pytest.raises(ValueError, match="has moved to other memory"):
            call()
    ids = ids.to(pytorch.device)
    assert cuembed.TableSet([table], mode="concat").forward(ids.view(1, 1, 1)).cpu().equal(out)


def test_a_trained_table_is_moved_and_loaded_in_inference_mode(pytorch):
    module, ids = stepped(pytorch, [9])[0].eval(), torch.tensor([9])
    expected = module(ids.to(pytorch.device)).cpu().double()
    with torch.inference_mode():
        module.to("cpu", torch.float64).load_state_dict(module.state_dict())
        assert module(ids).equal(expected)


def test_modules_that_share_a_table_still_do_after_a_move(pytorch):
    table = new_table("cpu")
    model = torch.nn.ModuleList([ct.Embedding.from_pretrained(table, own) for own in (False, True)])
    optimizer, ids = ct.optim.Adam(model[0].parameters(), lr=1), pytorch.put([5])
    before = model.to(pytorch.device, torch.float16)[0](ids)
    before.sum().backward()
    optimizer.step()
    assert_close(model[1](ids), before - 1, rtol=0, atol=0.01)
