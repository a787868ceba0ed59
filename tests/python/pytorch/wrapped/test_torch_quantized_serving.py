"""A quantized model on its way to a server: stored, moved, compiled, exported and captured."""

import copy
import io
import pickle

import pytest
import torch
from support.pytorch.quantized_models import FORMATS, Everything, inputs, quantized_twins
from support.pytorch.torch_models import FEATURES
from torch import nn
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same_results(found, expected, device, seed=0):
    batch = inputs(device, seed)
    assert_close(found(*batch), expected(*batch), rtol=0, atol=0)


def blank(device, format=FORMATS):
    with torch.device(device):
        model = Everything()
    if device != "meta":
        for weight in model.parameters():
            nn.init.zeros_(weight)
    return ct.quantize_tables(model, format)


def through_torch_save(model, path):
    torch.save(model.state_dict(), path)
    return torch.load(path, weights_only=True)


def through_safetensors(model, path):
    files = pytest.importorskip("safetensors.torch")
    files.save_file(model.state_dict(), path)
    return files.load_file(path)


@pytest.mark.parametrize("through", [through_torch_save, through_safetensors])
def test_a_state_dict_holds_the_packed_rows(pytorch, through, tmp_path):
    saved, loaded = quantized_twins(pytorch.device, FORMATS)[0], blank(pytorch.device)
    state = through(saved, tmp_path / "file")
    assert state["pooled.embedding_bags.tags.weight.int4_odd"].shape == (30, 6)
    assert state["pooled.embedding_bags.films.weight"].dtype == torch.float32
    loaded(*inputs(pytorch.device))
    loaded.load_state_dict(state)
    assert_same_results(loaded, saved, pytorch.device)


@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_a_server_never_needs_the_floats(pytorch, assign):
    saved, loaded = quantized_twins(pytorch.device, "int4")[0], blank("meta", "int4")
    with pytest.raises(RuntimeError, match="assign=True"):
        loaded.load_state_dict(saved.state_dict())
    if not assign:
        loaded.to_empty(device=pytorch.device)
    loaded.load_state_dict(saved.state_dict(), assign=assign)
    assert_same_results(loaded, saved, pytorch.device)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ("int8", "fp8_e4m3", "is fp8_e4m3, but the state dict has int8"),
        ("int4", None, "is a table of floats"),
        (None, "int4", "quantized table"),
    ],
)
def test_another_format_is_refused_even_without_strict(saved, loaded, message):
    # At this width, packed rows of int4 have the table's own shape.
    one, other = (ct.quantize_tables(ct.Embedding(4, 8), {"": own}) for own in (saved, loaded))
    before = other(torch.arange(4))
    with pytest.raises(RuntimeError, match=message):
        other.load_state_dict(one.state_dict(), strict=False)
    assert other(torch.arange(4)).equal(before)


@pytest.mark.parametrize(("saved", "loaded"), [(5, 6), (6, 5)])
def test_int4_rows_of_another_width_are_refused_though_their_bytes_fit(saved, loaded):
    one, other = (ct.quantize_tables(ct.Embedding(4, own), "int4") for own in (saved, loaded))
    before = other(torch.arange(4))
    with pytest.raises(RuntimeError, match="the same formats and widths"):
        other.load_state_dict(one.state_dict(), strict=False)
    assert other(torch.arange(4)).equal(before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state_dict", "safetensors", "cuembed", "distributed"])
def test_int4_rows_of_an_odd_width_are_stored(way, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = (ct.quantize_tables(ct.Embedding(4, 5), "int4") for _ in range(2))
    path = tmp_path / "file"
    assert list(saved.state_dict()) == ["weight.int4_odd"]
    if way == "cuembed":
        cuembed.save(path, saved)
        cuembed.load(path, loaded)
    elif way == "distributed":
        dcp.save(get_model_state_dict(saved), checkpoint_id=path)
        dcp.load(state := get_model_state_dict(loaded), checkpoint_id=path)
        set_model_state_dict(loaded, state)
    else:
        through = through_torch_save if way == "state_dict" else through_safetensors
        loaded.load_state_dict(through(saved, path))
    assert loaded(torch.arange(4)).equal(saved(torch.arange(4)))


def test_cuembeds_and_pytorchs_checkpoints(pytorch, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, first, second = (
        quantized_twins(pytorch.device, FORMATS)[0],
        *map(blank, [pytorch.device] * 2),
    )
    cuembed.save(tmp_path / "file", saved)
    cuembed.load(tmp_path / "file", first)
    assert_same_results(first, saved, pytorch.device)
    set_model_state_dict(second, get_model_state_dict(saved))
    assert_same_results(second, saved, pytorch.device)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_tables_of_its_own(pytorch, copied):
    model, twin = (quantized_twins(pytorch.device, FORMATS)[0] for _ in range(2))
    model.again = ct.Embedding.from_pretrained(torch.ones(1, 1))
    model.again.weight = model.tokens.weight
    model(*inputs(pytorch.device))
    other = copied(model)
    model.load_state_dict(blank(pytorch.device).state_dict(), strict=False)
    assert_same_results(other, twin, pytorch.device)
    assert other.again.weight is other.tokens.weight
    assert isinstance(other.tokens.weight, nn.Parameter)


def test_it_moves_with_its_model(pytorch):
    model, twin = quantized_twins("cpu", FORMATS)[0], quantized_twins(pytorch.device, FORMATS)[0]
    weight, expected = model.tokens.weight, model(*inputs("cpu"))
    assert_close(model.share_memory()(*inputs("cpu")), expected)
    assert_same_results(model.to(pytorch.device), twin, pytorch.device)
    assert model.tokens.weight is weight
    assert weight.device == weight.table.data.device == twin.tokens.weight.device
    assert_close(model.cpu()(*inputs("cpu")), expected)


def test_it_may_be_quantized_and_converted_in_inference_mode(pytorch):
    with torch.inference_mode():
        module = ct.quantize_tables(nn.Embedding.from_pretrained(torch.ones(4, 2)), "int8")
        assert module.to(pytorch.device, torch.float64)(pytorch.put([1])).tolist() == [[1, 1]]
        module.load_state_dict(module.state_dict(), assign=True)
    assert module.half()(pytorch.put([1])).dtype == torch.float16


def test_a_whole_graph_is_compiled(pytorch):
    model = quantized_twins(pytorch.device, FORMATS)[0]
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_same_results(run, model, pytorch.device)
        # The compiled graph reads the tables where they lie.
        model.load_state_dict(blank(pytorch.device).state_dict())
        assert not any(out.any() for out in run(*inputs(pytorch.device)))
    assert run.half()(*inputs(pytorch.device))[0].dtype == torch.float16


class Pooled(nn.Module):
    """Nothing but lookups, so that Inductor has no kernel to build."""

    def __init__(self, device):
        super().__init__()
        model = quantized_twins(device, "int8")[0]
        self.tokens, self.pooled = model.tokens, model.pooled

    def forward(self, indices, offsets):
        batch = ct.KeyedBags(list(FEATURES), indices, offsets)
        return self.tokens(indices), self.pooled(batch).values()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_changing_sizes(pytorch, mode):
    if mode != "default" and not pytorch.on_gpu:
        pytest.skip("the compiler records CUDA graphs only on a GPU")
    model = Pooled(pytorch.device)
    run = torch.compile(model, fullgraph=True, dynamic=True, mode=mode)
    for seed, nnz in enumerate([50, 50, 50, 61]):
        batch = inputs(pytorch.device, seed, nnz)
        assert_close(run(*batch), model(*batch), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_stored_with_its_packed_rows(pytorch, strict):
    model, file = quantized_twins(pytorch.device, FORMATS)[0], io.BytesIO()
    program = torch.export.export(model, inputs(pytorch.device), strict=strict)
    torch.export.save(program, file)
    assert_same_results(torch.export.load(file).module(), model, pytorch.device, seed=1)
    assert_same_results(program.run_decompositions().module(), model, pytorch.device, seed=2)


def test_a_cuda_graph_replays_it(torch_gpu):
    model, batch, stream = Pooled("cuda"), inputs("cuda"), torch_gpu.new_stream()
    model(*batch)
    torch_gpu.wait()
    results, replay = torch_gpu.capture(stream, lambda: model(*batch))
    torch._foreach_copy_(batch, inputs("cuda", 1))
    torch_gpu.wait()
    replay()
    torch_gpu.wait()
    assert_close(results, model(*batch), rtol=0, atol=0)
