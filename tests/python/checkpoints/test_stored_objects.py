"""What users stored with a release opens in every later one. Never rewrite a file in data/.

For a new release, run this as a module with that release's number, to store today's objects.
Use the oldest supported PyTorch for that, so that the files are tested with every release of it.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

import cuembed

torch = pytest.importorskip("torch")

from support.stored_modules import LabelledBag  # noqa: E402

import cuembed.torch as ct  # noqa: E402

DATA = Path(__file__).parents[1] / "data"
ROWS = torch.tensor([[1, 4], [4, 0]])


def table():
    return torch.arange(24.0).view(6, 4) / 8


def train(model, optimizer):
    optimizer.zero_grad()
    features = ct.KeyedBags(["words"], ROWS.flatten(), torch.tensor([0, 1, 4]))
    outputs = model["rows"](ROWS), model["bags"](ROWS), model["set"](features).values()
    sum(out.square().sum() for out in outputs).backward()
    optimizer.step()


def trained(kind):
    model = torch.nn.ModuleDict(
        {
            "rows": ct.Embedding.from_pretrained(table(), freeze=False),
            "bags": ct.EmbeddingBag.from_pretrained(table(), freeze=False, mode="mean"),
            "set": ct.EmbeddingBagCollection({"words": table()}, mode="sum"),
        }
    )
    optimizer = getattr(ct.optim, kind)(model.parameters(), lr=0.125)
    train(model, optimizer)
    return model, optimizer


def todays_objects():
    objects = {kind: trained(kind) for kind in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam")}
    return objects | {"quantized": cuembed.quantize(table(), "int4")}


@pytest.mark.parametrize("path", sorted(DATA.glob("pickles_*.pt")), ids=lambda path: path.stem)
def test_pickled_models_go_on_training_and_tables_keep_their_numbers(path):
    stored = torch.load(path, weights_only=False)
    found, expected = stored.pop("quantized"), cuembed.quantize(table(), "int4")
    np.testing.assert_array_equal(found.dequantize(), expected.dequantize())
    assert len(stored) >= 4
    for kind, (model, optimizer) in stored.items():
        fresh = trained(kind)
        train(*fresh)
        train(model, optimizer)
        torch.testing.assert_close(model.state_dict(), fresh[0].state_dict())


@pytest.mark.parametrize("line", (DATA / "torch_operators.txt").read_text().splitlines())
def test_the_operators_of_exported_programs_still_take_their_arguments(line):
    old = torch._C.parse_schema(line)
    operator = getattr(torch.ops.cuembed, old.name.removeprefix("cuembed::"))
    assert operator.default._schema.is_backward_compatible_with(old)


def keyed_bags():
    return ct.KeyedBags(["b", "a"], ROWS.flatten(), torch.tensor([0, 1, 1, 2, 4]), table()[1])


def collection():
    features = {"a": "second", "b": "first"}
    tables = {"first": table(), "second": -table()[:, :3].clone()}
    return ct.EmbeddingBagCollection(tables, mode="mean", features=features)


PLACEMENTS = {"a": ct.Placement("row_wise", [0, 1]), "b": ct.Placement("replicated", [0, 1])}


def plan():
    return ct.ShardingPlan({"a": (5000, 8), "b": (3, 8)}, 2, mode="sum", placement=PLACEMENTS)


def other_objects():
    """All else that a pickle can name: a batch, a result, a plan, and any class or function."""
    bag = ct.EmbeddingBag.from_pretrained(table(), freeze=False)
    return {
        "batch": keyed_bags(),
        "result": ct.KeyedEmbeddings(["a", "b"], [1, 3], table()),
        "collection": collection(),
        "plan": plan(),
        "converted": ct.convert(LabelledBag(6, 4, _weight=table())),
        "traced": torch.fx.symbolic_trace(torch.nn.Sequential(bag)),
        "names": {name: getattr(ct, name) for name in ct.__all__ if name != "optim"},
    }


@pytest.mark.parametrize("path", sorted(DATA.glob("objects_*.pt")), ids=lambda path: path.stem)
def test_other_pickled_objects_still_work(path):
    stored = torch.load(path, weights_only=False)
    expected = collection()(keyed_bags()).values()
    assert torch.equal(stored["collection"](stored["batch"]).values(), expected)
    assert torch.equal(stored["result"]["b"], table()[:, 1:])
    assert stored["plan"] == PLACEMENTS and repr(stored["plan"]) == repr(plan())
    assert isinstance(stored["converted"], ct.EmbeddingBag) and stored["converted"].label == "films"
    for name in ("converted", "traced"):
        assert torch.equal(stored[name](ROWS), table()[ROWS].mean(1))
    assert len(stored["names"]) >= 17
    for name, found in stored["names"].items():
        assert found is getattr(ct, name)
    # `weights_only` allows a class only under the module name that it has today.
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        named = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    finally:
        torch.serialization.add_safe_globals(allowed)
    classes = [kind for kind in stored["names"].values() if isinstance(kind, type)]
    assert {f"{kind.__module__}.{kind.__name__}" for kind in classes} <= named


class Lookups(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = ct.Embedding.from_pretrained(table(), freeze=False, padding_idx=4)
        self.sums = ct.EmbeddingBag.from_pretrained(table(), freeze=False, mode="sum", sparse=True)
        self.maxima = ct.EmbeddingBag.from_pretrained(table(), freeze=False, mode="max")
        self.set = collection()
        self.weights = torch.nn.Parameter(table()[2].clone())

    def forward(self, rows, offsets):
        pooled = self.set(ct.KeyedBags(["a", "b"], rows.flatten(), offsets, self.weights)).values()
        sums = self.sums(rows, per_sample_weights=self.weights.view(2, 2))
        return torch.cat([self.rows(rows).flatten(1), sums, self.maxima(rows), pooled], 1)


INPUTS = ROWS, torch.tensor([0, 1, 1, 2, 4])


def exported():
    program = torch.export.export(Lookups(), INPUTS)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


@pytest.mark.parametrize("path", sorted(DATA.glob("exported_*.pt2")), ids=lambda path: path.stem)
def test_an_exported_program_gives_the_same_results_and_gradients(path):
    if path.stem == "exported_1" and torch.__version__ < "2.13":
        pytest.skip("PyTorch 2.13 wrote the file")

    def results(model):
        out = model(*INPUTS)
        out.square().sum().backward()
        return out, {name: parameter.grad for name, parameter in model.named_parameters()}

    found = results(torch.export.load(path).module())
    torch.testing.assert_close(found, results(Lookups()), rtol=0, atol=0)


if __name__ == "__main__":
    torch.save(todays_objects(), DATA / f"pickles_{sys.argv[1]}.pt")
    torch.save(other_objects(), DATA / f"objects_{sys.argv[1]}.pt")
    torch.export.save(exported(), DATA / f"exported_{sys.argv[1]}.pt2")
