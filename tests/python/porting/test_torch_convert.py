"""`convert` on subclasses and on Hugging Face's models, what it says it leaves, and `revert`."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from support.pytorch.torch_models import assert_same_step, batch, collection, twins  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import parametrize  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cuembed  # noqa: E402
from cuembed.torch import Embedding, EmbeddingBag, convert, optim, revert  # noqa: E402

INDICES = torch.tensor([[1, 3], [0, 1]])


class Scaled(nn.Embedding):
    def forward(self, input):
        return super().forward(input).mul_(3)


class Shifted(Scaled):
    def forward(self, input, shift=1):
        return super(Shifted, self).forward(input + shift)  # noqa: UP008


class Halved(nn.EmbeddingBag):
    @torch.autocast("cpu", enabled=False)
    def forward(self, input):
        return super().forward(input) / 2


class Sliced(nn.Embedding):
    def forward(self, input):
        return self.weight[: input.shape[1]]


class OnSliced(Sliced):
    def forward(self, input):
        return 2 * super().forward(input)


class Careless(nn.Embedding):
    def forward(self, input):
        return super(type(self), self).forward(input)


class AlsoCareless(nn.Embedding):
    def forward(self, input):
        return super(self.__class__, self).forward(input)


def is_queued(table):
    return "queued" in repr(table.grad)


@pytest.mark.parametrize("kind", [Scaled, Shifted, Halved])
def test_a_subclass_keeps_its_forward_and_runs_on_cuembed(pytorch, kind, caplog):
    theirs, indices = kind(5, 4).to(pytorch.device), INDICES.to(pytorch.device)
    converted = convert(convert(copy.deepcopy(theirs)))
    for ours in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same_step(ours, theirs, (indices,))
        optimizer = optim.SGD(ours.parameters())
        optimizer.zero_grad()
        ours(indices).sum().backward()
        assert isinstance(ours, kind) and is_queued(ours.weight)
        assert type(revert(ours)) is kind
    assert not caplog.messages


def test_a_subclass_compiles():
    theirs = Shifted(5, 4)
    ours = convert(copy.deepcopy(theirs))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_step(ours, theirs, (INDICES,), compiled)


def test_each_module_that_is_left_is_logged_with_the_reason(caplog):
    patched = nn.Embedding(5, 4)
    patched.forward = lambda input: input
    left = {
        "sliced": (Sliced(5, 4), "Sliced.forward does not call super"),
        "derived": (OnSliced(5, 4), ": Sliced.forward does not call super"),
        "careless": (Careless(5, 4), "does not call super"),
        "also": (AlsoCareless(5, 4), "does not call super"),
        "patched": (patched, "forward of its own"),
        "integers": (nn.Embedding.from_pretrained(INDICES), "not a matrix of floats"),
    }
    model = nn.ModuleDict({name: module for name, (module, _) in left.items()})
    kinds = list(map(type, model.values()))
    assert list(map(type, convert(model).values())) == kinds
    assert len(caplog.messages) == len(left)
    for name, (_, reason) in left.items():
        assert any(f"leaves {name} (" in line and reason in line for line in caplog.messages)


def test_a_reverted_model_trains_and_is_pickled_without_cuembed(pytorch):
    theirs, ours = twins(pytorch.device)
    tables, optimizer = ours.tables(), optim.SGD(ours.tables(), lr=0)
    ours(*batch(pytorch.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert revert(ours) is ours and list(map(id, ours.tables())) == list(map(id, tables))
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    assert_same_step(ours, theirs, batch(pytorch.device))
    assert b"cuembed." not in pickle.dumps(ours)


def test_a_parametrized_subclass_goes_there_and_back():
    theirs = parametrize.register_parametrization(Scaled(5, 4), "weight", nn.Tanh())
    ours = convert(copy.deepcopy(theirs))
    assert isinstance(ours, Embedding)
    assert_same_step(ours, theirs, (INDICES,))
    assert not isinstance(revert(ours), Embedding)
    assert_same_step(ours, theirs, (INDICES,))
    assert type(parametrize.remove_parametrizations(ours, "weight")) is Scaled


def test_revert_leaves_what_pytorch_cannot_run(caplog):
    class Derived(Embedding):
        pass

    cached = EmbeddingBag.from_pretrained(cuembed.CachedTable(torch.ones(50, 4), 32, device="cpu"))
    model = nn.Sequential(collection("cpu"), cached, Derived(5, 4))
    kinds = list(map(type, model.modules()))
    assert list(map(type, revert(model).modules())) == kinds
    for line, reason in zip(caplog.messages, ["collections", "cached", "derives"], strict=True):
        assert reason in line


def test_revert_leaves_a_collections_table_wherever_else_it_stands():
    tables = collection("cpu")
    model = revert(nn.Sequential(tables.embedding_bags["users"], tables))
    assert type(model[0]) is EmbeddingBag


def test_a_table_that_a_collection_made_is_pickled_without_cuembed():
    table = cuembed.torch.EmbeddingCollection({"a": (3, 2)}).embeddings["a"]
    assert b"cuembed" not in pickle.dumps(revert(table))


def bart(transformers):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    options = {f"{side}_{name}": n for name, n in sizes.items() for side in ("encoder", "decoder")}
    config = transformers.BartConfig(vocab_size=30, d_model=16, scale_embedding=True, **options)
    return transformers.BartForConditionalGeneration(config)


def gemma(transformers):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.GemmaForCausalLM(transformers.GemmaConfig(vocab_size=30, **sizes, **heads))


@pytest.mark.parametrize("make", [bart, gemma])
def test_hugging_face_models(pytorch, make, caplog):
    theirs = make(pytest.importorskip("transformers")).to(pytorch.device).eval()
    ours, tokens = convert(copy.deepcopy(theirs)), torch.randint(30, (2, 6), device=pytorch.device)
    tables = [module for module in ours.modules() if isinstance(module, nn.Embedding)]
    assert tables and all(isinstance(table, Embedding) for table in tables)
    assert not [record for record in caplog.records if record.name == "cuembed"]
    found, expected = (model(tokens, labels=tokens) for model in (ours, theirs))
    assert_close(found.logits, expected.logits)
    (found.loss + expected.loss).backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert list(map(type, revert(ours).modules())) == list(map(type, theirs.modules()))
