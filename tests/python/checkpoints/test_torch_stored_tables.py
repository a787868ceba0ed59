"""Dynamic and quantized tables that a release stored open in every later one, with all their state.

Each folder data/tables_<release> also has the results that its release went on to get. Never
rewrite one. For a new release, run this as a module with that release's number. Use the oldest
supported PyTorch for that, so that the files are tested with every release of it.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.sharding.ranks import Ranks
from torch import nn
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct
from cuembed.torch import optim

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DATA = Path(__file__).parents[1] / "data"
BEFORE, AFTER = range(6), range(6, 10)


@pytest.fixture(params=sorted(DATA.glob("tables_*")), ids=lambda path: path.name)
def folder(request):
    return request.param


def expected(folder, name):
    return torch.load(folder / "results.pt")[name]


def batch(step):
    """Some raw ids come in every step, and the others now and then."""
    numbers = (torch.arange(6) ** 2 * (step + 1) + step // 2 * torch.arange(6)) % 17
    values = torch.cat([(numbers - 5) * 2**40, numbers % 7])
    return ct.KeyedBags(["raw", "row"], values, torch.tensor([0, 2, 6, 9, 12]))


def loss_of(outputs):
    return sum((out + 1).square().sum() for out in outputs)


class Model(nn.Module):
    """Stored pickles hold only `parts`, so that they name no class of the tests."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def forward(self, values, offsets):
        bags, parts = ct.KeyedBags(["raw", "row"], values, offsets), self.parts
        pooled = parts["pooled"](bags).values()
        rows = [own.values() for own in parts["sequences"](bags).values()]
        return [parts["head"](pooled), parts["bag"](values[:6].view(2, 3)), *rows]


def new_parts(seed):
    torch.manual_seed(seed)
    admitting = {"admit_after": 2, "admission_counters": 64}
    pooled = {
        "raw": cuembed.DynamicTable(3, seed=seed, max_rows=6, evict="lfu", **admitting),
        "row": ct.TableConfig(7, 2, init=cuembed.init.Normal(0.5), padding_idx=1),
    }
    sequences = {
        "raw": cuembed.DynamicTable(2, seed=seed, init=cuembed.init.Normal(0.5)),
        "row": ct.TableConfig(7, 4),
    }
    recent = cuembed.DynamicTable(2, seed=seed, max_rows=8)
    return nn.ModuleDict(
        {
            "pooled": ct.EmbeddingBagCollection(pooled, mode={"raw": "sum", "row": "mean"}),
            "sequences": ct.EmbeddingCollection(sequences),
            "bag": ct.EmbeddingBag.from_pretrained(recent, freeze=False, mode="sum"),
            "head": nn.Linear(5, 1),
        }
    )


def new_run(seed):
    parts = new_parts(seed)
    return parts, optim.Combined(
        optim.RowwiseAdam(parts["pooled"].parameters(), 0.125, eps=0.01),
        optim.Ftrl(parts["sequences"].parameters(), 0.125),
        optim.SGD(parts["bag"].parameters(), 1 / 64, momentum=0.5),
        torch.optim.SGD(parts["head"].parameters(), 1 / 64, momentum=0.5),
    )


def outputs_of(model, step):
    return model(batch(step).values(), batch(step).offsets())


def train(parts, optimizer, steps):
    """Returns each step's outputs, and then what each dynamic table has admitted and evicted."""
    results = []
    for step in steps:
        optimizer.zero_grad()
        outputs = outputs_of(Model(parts), step)
        loss_of(outputs).backward()
        optimizer.step()
        results.append([out.detach() for out in outputs])
    for table in [own.table for own in parts.parameters() if hasattr(own, "table")]:
        counts = [table.stats()[name] for name in ("admitted", "evicted", "rejected")]
        results.append(torch.tensor([*counts, *table.ids().tolist()]))
    return results


def load_state_dicts(folder):
    run = new_run(seed=0)
    for own, state in zip(run, torch.load(folder / "state_dicts.pt"), strict=True):
        own.load_state_dict(state)
    return run


def load_pickle(folder):
    return torch.load(folder / "pickle.pt", weights_only=False)


def load_checkpoint(folder):
    """The file has only the tables and their state."""
    parts, optimizer = new_run(seed=0)
    dense = optimizer.optimizers[-1]
    for own, state in zip((parts["head"], dense), torch.load(folder / "dense.pt"), strict=True):
        own.load_state_dict(state)
    cuembed.load(folder / "tables.safetensors", parts, optimizer)
    return parts, optimizer


@pytest.mark.parametrize("load", [load_state_dicts, load_pickle, load_checkpoint])
def test_training_goes_on_as_in_the_release(folder, load):
    assert_close(train(*load(folder), AFTER), expected(folder, "training"))


def quantized(parts):
    formats = {"pooled": "int4", "sequences": "fp8_e4m3", "bag": "int8"}
    return ct.quantize_tables(parts, formats).eval()


def load_quantized_state_dict(folder):
    parts = quantized(new_parts(seed=0))
    parts.load_state_dict(torch.load(folder / "quantized_state_dict.pt"))
    return Model(parts)


def load_quantized_pickle(folder):
    return Model(torch.load(folder / "quantized_pickle.pt", weights_only=False))


def load_quantized_checkpoint(folder):
    parts = quantized(new_parts(seed=0))
    parts["head"].load_state_dict(torch.load(folder / "dense.pt")[0])
    cuembed.load(folder / "quantized.safetensors", parts)
    return Model(parts)


def load_exported(folder):
    return torch.export.load(folder / "quantized.pt2").module()


@pytest.mark.parametrize(
    "load",
    [load_quantized_state_dict, load_quantized_pickle, load_quantized_checkpoint, load_exported],
)
def test_a_quantized_model_serves_as_in_the_release(folder, load):
    assert_close(outputs_of(load(folder), 0), expected(folder, "serving"))


def test_batches_and_results_load_with_weights_only(folder):
    bags, pooled, rows = torch.load(folder / "batch.pt")
    assert bags.keys() == pooled.keys() == ["raw", "row"] and bags.length_per_key() == [6, 6]
    assert torch.equal(bags.values(), batch(0).values())
    assert rows.lengths().tolist() == [2, 4]
    assert_close([pooled["row"], rows.values()], expected(folder, "batch"))


def train_shards(device, folder, is_writing):
    """All ranks bring the same batch, and so get the same rows."""
    table = cuembed.DynamicTable(2, seed=int(is_writing), admit_after=2, admission_counters=256)
    model = ct.ShardedEmbeddingCollection({"raw": table}, placement="row_wise", device=device)
    optimizer = optim.Adagrad(model.parameters(), 0.125, eps=0.01)

    def step(number):
        optimizer.zero_grad()
        rows = model(batch(number))["raw"].values()
        loss_of([rows]).backward()
        optimizer.step()
        return rows.tolist()

    state = {"tables": model, "optimizer": optimizer}
    if is_writing:
        for number in BEFORE:
            step(number)
        dcp.save(state, checkpoint_id=folder / "sharded")
    else:
        dcp.load(state, checkpoint_id=folder / "sharded")
    return [step(number) for number in AFTER]


def test_a_sharded_dynamic_table_goes_on_as_in_the_release(folder, ranks_of):
    for found in ranks_of("gloo-cpu-2").run(train_shards, folder, False):
        assert_close(torch.tensor(found), expected(folder, "sharded"))


def store():
    """Writes to the current folder, since a distributed checkpoint records the path given to it."""
    run, results = new_run(seed=1), {}
    train(*run, BEFORE)
    torch.save([own.state_dict() for own in run], "state_dicts.pt")
    torch.save(run, "pickle.pt")
    torch.save([run[0]["head"].state_dict(), run[1].optimizers[-1].state_dict()], "dense.pt")
    cuembed.save("tables.safetensors", *run)
    results["training"] = train(*run, AFTER)

    parts = quantized(load_pickle(Path())[0])
    torch.save(parts.state_dict(), "quantized_state_dict.pt")
    torch.save(parts, "quantized_pickle.pt")
    cuembed.save("quantized.safetensors", parts)
    program = torch.export.export(Model(parts), (batch(0).values(), batch(0).offsets()))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, "quantized.pt2")
    with torch.no_grad():
        results["serving"] = outputs_of(Model(parts), 0)
        pooled, rows = parts["pooled"](batch(0)), parts["sequences"](batch(0))["raw"]
    torch.save([batch(0), pooled, rows], "batch.pt")
    results["batch"] = [pooled["row"], rows.values()]

    with TemporaryDirectory() as scratch:
        ranks = Ranks(2, "gloo", "cpu", Path(scratch))
        results["sharded"] = torch.tensor(ranks.run(train_shards, Path(), True)[0])
        ranks.stop()
    torch.save(results, "results.pt")


if __name__ == "__main__":
    (DATA / f"tables_{sys.argv[1]}").mkdir()
    os.chdir(DATA / f"tables_{sys.argv[1]}")
    store()
