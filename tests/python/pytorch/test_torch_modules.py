"""The modules and `convert`, among PyTorch's everyday tools."""

import copy
import io
import pickle

import pytest
import torch
from support.pytorch.torch_models import (
    ROWS,
    WIDTH,
    Model,
    assert_same_gradients,
    assert_same_step,
    batch,
    loss,
    twins,
)
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuembed.torch import Embedding, EmbeddingBag, convert

INDICES = torch.tensor([[1, 2, 2], [0, 3, 1]])
OPTIONS = {"padding_idx": -3, "max_norm": 1.5, "norm_type": 1.0}


def is_ours(module):
    return "Cuembed" in type(module(INDICES).grad_fn).__name__


@pytest.mark.parametrize(
    "ours, theirs, options",
    [
        (Embedding, nn.Embedding, OPTIONS | {"scale_grad_by_freq": True}),
        (Embedding, nn.Embedding, {"sparse": True}),
        (EmbeddingBag, nn.EmbeddingBag, OPTIONS | {"mode": "max"}),
        (EmbeddingBag, nn.EmbeddingBag, {"sparse": True}),
    ],
)
def test_a_module_is_pytorchs_but_for_its_kernels(pytorch, ours, theirs, options):
    modules = []
    for kind in (ours, theirs):
        torch.manual_seed(0)
        modules.append(kind(5, 4, device=pytorch.device, **options))
    assert isinstance(modules[0], theirs) and repr(modules[0]) == repr(modules[1])
    outputs = [module(INDICES.to(pytorch.device)) for module in modules]
    assert_close(*outputs)
    assert_close(*(module.state_dict() for module in modules))
    for out in outputs:
        out.square().sum().backward()
    assert_same_gradients(*modules)


def test_a_bag_module_passes_its_last_options_on():
    bag = EmbeddingBag(3, 1, mode="sum", scale_grad_by_freq=True, include_last_offset=True)
    bag(torch.tensor([2, 2]), torch.tensor([0, 2]), torch.tensor([1.0, 5.0])).backward()
    assert bag.weight.grad.tolist() == [[0], [0], [3]]


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_from_pretrained(kind):
    table = torch.randn(5, 4)
    frozen = kind.from_pretrained(table)
    assert type(frozen) is kind and frozen.weight.data_ptr() == table.data_ptr()
    assert not frozen(INDICES).requires_grad
    assert is_ours(kind.from_pretrained(table, freeze=False))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_converted_model_agrees(pytorch, sparse):
    theirs, ours = twins(pytorch.device, sparse=sparse)
    assert (type(ours.tokens), type(ours.bags)) == (Embedding, EmbeddingBag)
    assert_same_step(ours, theirs, batch(pytorch.device))


def test_convert_keeps_parameters_ties_and_hooks():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    table = model[1].weight = model[0].weight
    model[0].register_forward_hook(lambda module, inputs, out: 2 * out)
    theirs = copy.deepcopy(model)
    assert convert(convert(model)) is model and type(model[0]) is Embedding
    assert model[0].weight is table and model[1].weight is table
    assert_same_step(model, theirs, (INDICES,))


class Scaled(nn.Embedding):
    def forward(self, input):
        return 3 * nn.functional.embedding(input, self.weight)


class Ones(nn.Embedding):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


def test_convert_leaves_alone_what_it_would_break():
    patched = nn.Embedding(5, 4)
    patched.forward = lambda input: input
    of_integers = nn.Embedding.from_pretrained(INDICES)
    transposed = nn.Embedding.from_pretrained(torch.ones(4, 5).t())
    model = nn.ModuleList([Scaled(5, 4), patched, of_integers, transposed])
    assert [type(module) for module in convert(model)] == [Scaled, *[nn.Embedding] * 3]
    with pytest.raises(TypeError, match="expected a module"):
        convert([patched])


def test_a_subclass_without_a_forward_keeps_its_methods():
    module = convert(Ones(5, 4))
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(each, Ones) and is_ours(each)
        assert each(INDICES).eq(1).all()


def test_a_parametrized_table():
    theirs = parametrize.register_parametrization(nn.Embedding(5, 4), "weight", nn.Tanh())
    ours = convert(copy.deepcopy(theirs))
    assert is_ours(ours) and not is_ours(theirs)
    assert_same_step(ours, theirs, (INDICES,))
    assert type(parametrize.remove_parametrizations(ours, "weight")) is Embedding


def test_copies_and_files(pytorch):
    theirs, ours = twins(pytorch.device)
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for twin in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        assert type(twin.bags) is EmbeddingBag
        assert_same_step(twin, theirs, batch(pytorch.device))
        assert ours.bags.weight.grad is None


def test_it_follows_to(pytorch):
    theirs, ours = twins("cpu")
    assert_same_step(ours, theirs, batch("cpu"))
    for model in (ours, theirs):
        model.to(pytorch.device, torch.float64)
    assert_same_step(ours, theirs, batch(pytorch.device))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_meta_device(pytorch, sparse):
    with torch.device("meta"):
        ours = convert(Model(max_norm=100.0, sparse=sparse))
    out = ours(*batch("meta"))
    out.sum().backward()
    assert out.is_meta and out.shape == (6, 3)
    assert ours.bags.weight.grad.shape == (ROWS, WIDTH)
    theirs, _ = twins(pytorch.device, sparse=sparse)
    ours.zero_grad()
    ours.to_empty(device=pytorch.device).load_state_dict(theirs.state_dict())
    assert_same_step(ours, theirs, batch(pytorch.device))


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_inference_mode(pytorch, max_norm):
    theirs, ours = twins(pytorch.device, max_norm=max_norm)
    with torch.inference_mode():
        inputs = batch(pytorch.device)
        assert_close(ours(*inputs), theirs(*inputs))
        assert_close(twins(pytorch.device, max_norm=max_norm)[1](*inputs), ours(*inputs))
    assert_same_step(ours, theirs, batch(pytorch.device, seed=1))


def test_autocast(pytorch):
    theirs, ours = twins(pytorch.device)
    inputs = batch(pytorch.device)
    with torch.autocast(pytorch.device, torch.bfloat16):
        assert ours.tokens(inputs[0]).dtype == theirs.tokens(inputs[0]).dtype == torch.float32
        losses = loss(ours, inputs), loss(theirs, inputs)
        # A layer under autocast gives weights of another type than the table's.
        weights = torch.ones_like(inputs[1], dtype=torch.bfloat16).requires_grad_()
        assert_close(ours.bags(*inputs[1:], weights), theirs.bags(*inputs[1:]))
    assert_close(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pytorch, reentrant):
    theirs, ours = twins(pytorch.device)
    one = torch.ones((), device=pytorch.device, requires_grad=True)

    def run(*inputs):
        return checkpoint(lambda x: x * ours(*inputs), one, use_reentrant=reentrant)

    assert_same_step(ours, theirs, batch(pytorch.device), run)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_see_the_lookup():
    theirs, ours = twins("cpu")
    assert_close(torch.fx.symbolic_trace(ours)(*batch("cpu")), theirs(*batch("cpu")))
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    with torch.no_grad(), pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(ours, batch("cpu"))
    assert_close(traced(*batch("cpu", seed=1)), theirs(*batch("cpu", seed=1)))
