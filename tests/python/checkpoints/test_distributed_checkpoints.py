"""torch.distributed.checkpoint and safetensors, with `Combined` and each kind of table."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from support.runtime.programs import run_python  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save  # noqa: E402
from torch.distributed.checkpoint.state_dict import (  # noqa: E402
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.testing import assert_close  # noqa: E402

import cuembed  # noqa: E402
import cuembed.torch as ct  # noqa: E402
from cuembed.torch import optim  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

IDS = torch.tensor([7, 2])
TABLES = {
    "plain": lambda: torch.randn(9, 8),
    "dynamic": lambda: cuembed.DynamicTable(8),
    "cached": lambda: cuembed.CachedTable(torch.randn(99, 8), 32, device="cpu"),
}
OPTIONS = {
    "nested": {},
    "flat": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
}


def new(kind):
    model = nn.Sequential(ct.Embedding.from_pretrained(TABLES[kind](), False), nn.Linear(8, 1))
    dense = torch.optim.Adam(model[1].parameters(), 0.1)
    return model, optim.Combined(optim.Adam(model[0].parameters(), 0.1), dense)


def train(model, optimizer):
    for _ in range(2):
        model(IDS).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_train_alike(*pairs):
    assert_close(*(train(*pair)[0](IDS) for pair in pairs), rtol=0, atol=0)


def by_name(pair, options=None):
    keys = "model_state_dict", "optim_state_dict"
    return dict(zip(keys, get_state_dict(*pair, options=options), strict=True))


@pytest.mark.parametrize("is_stored", [False, True], ids=["directly", "stored"])
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kind", TABLES)
def test_a_fresh_combined_resumes(kind, option, is_stored, tmp_path):
    saved, fresh, options = train(*new(kind)), new(kind), StateDictOptions(**OPTIONS[option])
    state = copy.deepcopy(by_name(saved, options))
    if is_stored:
        dcp.save(state, checkpoint_id=tmp_path)
        dcp.load(state := by_name(fresh, options), checkpoint_id=tmp_path)
    set_state_dict(*fresh, **state, options=options)
    assert_train_alike(saved, fresh)


@pytest.mark.parametrize("option", ["nested", "flat"])
def test_a_combined_that_accelerate_has_wrapped_resumes(option, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    saved, options = train(*new("plain")), StateDictOptions(**OPTIONS[option])
    model, optimizer = new("plain")
    fresh = model, accelerator.prepare(optimizer)
    set_state_dict(*fresh, **copy.deepcopy(by_name(saved, options)), options=options)
    cuembed.save(tmp_path / "file", *fresh)
    cuembed.load(tmp_path / "file", *fresh)
    assert_train_alike(saved, fresh)


def test_making_the_dense_state_leaves_parameters_rates_and_gradients():
    model, _ = new("plain")
    rows = nn.Embedding(3, 1, sparse=True)
    whole = nn.ModuleList([model, rows])
    members = [
        optim.SGD(model[0].parameters()),
        torch.optim.AdamW(model[1].parameters(), torch.tensor(0.5), weight_decay=1),
        torch.optim.SparseAdam(rows.parameters(), 0.25),
    ]
    model(IDS).sum().backward()
    before, grad = copy.deepcopy(whole.state_dict()), model[1].bias.grad
    _, state = get_state_dict(whole, optim.Combined(*members))
    assert state["state"].keys() == before.keys()
    assert [group["lr"] for group in state["param_groups"][1:]] == [0.5, 0.25]
    assert model[1].bias.grad is grad and rows.weight.grad is None
    assert_close(whole.state_dict(), before, rtol=0, atol=0)


def test_a_parameter_that_never_had_a_gradient_needs_no_stored_state(tmp_path):
    saved, fresh = new("plain"), new("plain")
    for model, optimizer in (saved, fresh):
        model.unused = nn.Parameter(torch.ones(1))
        optimizer.optimizers[1].add_param_group({"params": [model.unused]})
    dcp.save(by_name(train(*saved)), checkpoint_id=tmp_path)
    dcp.load(state := by_name(fresh), checkpoint_id=tmp_path)
    set_state_dict(*fresh, **state, options=StateDictOptions(strict=False))
    assert_train_alike(saved, fresh)


def served(kind):
    """The kinds of table that a state dict has under several keys, or under another."""
    model = train(*new(kind.removeprefix("quantized ")))[0].eval()
    return ct.quantize_tables(model, "int8") if kind.startswith("quantized") else model


SERVED = ["dynamic", "quantized plain", "quantized dynamic", "quantized cached"]


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"full_state_dict": True}], ids=str)
@pytest.mark.parametrize("kind", SERVED)
def test_a_compiled_model_loads(kind, options):
    saved, loaded = served(kind), served(kind)
    state = get_model_state_dict(torch.compile(saved))
    found = set_model_state_dict(torch.compile(loaded), state, options=StateDictOptions(**options))
    assert not found.missing_keys and not found.unexpected_keys
    assert loaded(IDS).equal(saved(IDS))


def test_a_compiled_model_refuses_another_kind_of_table():
    state, options = get_model_state_dict(served("dynamic")), StateDictOptions(strict=False)
    with pytest.raises(RuntimeError, match="is a table of floats"):
        set_model_state_dict(torch.compile(new("plain")[0]), state, options=options)


@pytest.mark.parametrize("kind", SERVED)
def test_frozen_tables_may_be_left_out(kind):
    model = served(kind)
    model[0].requires_grad_(False)
    options = StateDictOptions(ignore_frozen_params=True, strict=False)
    state = get_model_state_dict(torch.compile(model), options=options)
    assert list(state) == ["1.weight", "1.bias"]
    missing = set_model_state_dict(model, state, options=options).missing_keys
    assert missing and set(missing) <= model.state_dict().keys()


def test_pytorchs_module_may_be_imported_last():
    program = """
import torch, cuembed.torch as ct
saved = ct.quantize_tables(ct.Embedding(9, 8), "int8")
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
print(len(get_model_state_dict(saved, options=StateDictOptions(ignore_frozen_params=True))))
"""
    assert run_python("-c", program).strip() == "0"


@pytest.mark.parametrize("kind", ["plain", "dynamic"])
def test_a_checkpoint_is_converted_to_one_file(kind, tmp_path):
    saved, fresh = train(*new(kind)), new(kind)
    dcp.save(dict(zip("mo", saved, strict=True)), checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file")
    state = torch.load(tmp_path / "file")
    for key, own in zip("mo", fresh, strict=True):
        own.load_state_dict(state[key])
    assert_train_alike(saved, fresh)


def test_a_cached_table_is_saved_in_the_background(tmp_path):
    saved, fresh = train(*new("cached")), new("cached")
    saving = dcp.async_save(dict(zip("mo", saved, strict=True)), checkpoint_id=tmp_path)
    train(*saved)
    saving.result()
    dcp.load(dict(zip("mo", fresh, strict=True)), checkpoint_id=tmp_path)
    assert_train_alike(saved, train(*fresh))


@pytest.mark.parametrize("kind", ["quantized plain", "quantized dynamic"])
def test_safetensors_stores_a_shared_table_once(kind, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    saved, loaded = (nn.ModuleList([served(kind)[0], ct.Embedding(9, 8)]) for _ in range(2))
    for model in (saved, loaded):
        model[1].weight = model[0].weight
    files.save_model(saved, tmp_path / "file")
    files.load_model(loaded, tmp_path / "file")
    assert loaded[1](IDS).equal(saved[0](IDS))
