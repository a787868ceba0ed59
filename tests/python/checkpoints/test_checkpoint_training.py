"""An optimizer's state in a checkpoint."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.ops.batches import counting_table, seeded
from support.ops.checks import assert_matches

import cuembed
from cuembed import optim

# Written by release 0.1.0. Every later release must load it, so it is never written again.
VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint_v1.safetensors"

OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "adagrad": optim.Adagrad,
    "rowwise": optim.RowwiseAdagrad,
    "adam": optim.Adam,
    "rowwise_adam": optim.RowwiseAdam,
    "ftrl": partial(optim.Ftrl, l1=0.1),
}
SHAPES = {"user": (20, 8), "item": (9, 5)}
BAGS, HOTNESS = 6, 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


class Run:
    """Trains one table, or a set of several."""

    def __init__(self, target, kind, dtype="float32", shapes=SHAPES, seed=0, lr=0.01):
        self.target, self.dtype = target, dtype
        rng = seeded(seed)
        self.named = {n: target.put(rng.normal(size=shape), dtype) for n, shape in shapes.items()}
        self.is_set = list(shapes) != ["table"]
        self.tables = (
            cuembed.TableSet(self.named, mode="sum") if self.is_set else self.named["table"]
        )
        self.optimizer = OPTIMIZERS[kind](self.tables, lr, seed=seed)

    def train(self, steps):
        rows, widths = zip(*(table.shape for table in self.named.values()), strict=True)
        for step in steps:
            rng = seeded("step", step)
            indices = np.concatenate([rng.integers(0, count, BAGS * HOTNESS) for count in rows])
            bags = self.target.put(indices), self.target.put(range(0, len(indices) + 1, HOTNESS))
            if self.is_set:
                t = self.tables.transpose(*bags)
            else:
                t = cuembed.transpose(*bags, num_rows=rows[0], mode="sum")
            gradient = self.target.put(rng.normal(size=(BAGS, sum(widths))), self.dtype)
            self.optimizer.step(gradient, t)
        return self

    def bits(self):
        arrays = self.named | self.optimizer.state_dict()
        return {key: self.target.get(array).tobytes() for key, array in arrays.items()}

    def save(self, path):
        cuembed.save(path, self.tables, self.optimizer)

    def load(self, path):
        cuembed.load(path, self.tables, self.optimizer)
        return self


@pytest.mark.parametrize("shapes", [{"table": (20, 8)}, SHAPES], ids=["one", "set"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(mutable, path, kind, dtype, shapes):
    start = partial(Run, mutable, kind, dtype, shapes)
    start(seed=2**40 + 5).train(range(7)).save(path)
    resumed = start(seed=1).load(path).train(range(7, 10))
    assert resumed.bits() == start(seed=2**40 + 5).train(range(10)).bits()


def test_a_run_goes_back_to_its_checkpoint(mutable, path):
    run = Run(mutable, "adam", "float16").train(range(3))
    run.save(path)
    first_time = run.train(range(3, 6)).bits()
    assert run.load(path).train(range(3, 6)).bits() == first_time


def test_a_checkpoint_moves_between_frameworks_and_devices(mutable, backend, path):
    source = Run(mutable, "rowwise", "bfloat16", seed=3).train(range(2))
    source.save(path)
    assert Run(backend, "rowwise", "bfloat16").load(path).bits() == source.bits()


def test_all_state_is_in_the_file(backend, path):
    run = Run(backend, "adam", seed=7).train(range(3))
    run.save(path)
    found = safetensors.numpy.load_file(path)
    kinds = [f"{name}.{kind}" for name in SHAPES for kind in ("exp_avg", "exp_avg_sq")]
    assert set(found) == {*SHAPES, *(f"__optimizer__.{k}" for k in ["step", "seed", "lr", *kinds])}
    assert [found[f"__optimizer__.{key}"] for key in ("step", "seed", "lr")] == [3, 7, 0.01]
    for key in kinds:
        assert_matches(found[f"__optimizer__.{key}"], backend.get(run.optimizer.state_dict()[key]))


def test_the_rate_is_not_overwritten(backend, path):
    Run(backend, "adam", lr=0.5).save(path)
    optimizer = Run(backend, "adam", lr=0.25).load(path).optimizer
    assert optimizer.lr == 0.25 == backend.get(optimizer.state_dict()["lr"])


def test_without_an_optimizer_stored_state_is_ignored(backend, path):
    source, run = Run(backend, "adam").train(range(2)), Run(backend, "adagrad", seed=1)
    source.save(path)
    expected = run.bits() | {name: source.bits()[name] for name in SHAPES}
    cuembed.load(path, run.tables)
    assert run.bits() == expected


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ("adagrad", "adam", "lacks '__optimizer__.item.exp_avg'.* has '__optimizer__.item.sum'"),
        ("adagrad", "rowwise", "lacks '__optimizer__.item.row_sum'"),
        ("adam", "rowwise_adam", "lacks '__optimizer__.item.row_exp_avg_sq'"),
        ("sgd", "momentum", "lacks '__optimizer__.item.momentum'"),
        ("momentum", "sgd", "has '__optimizer__.item.momentum'"),
        (None, "sgd", "no optimizer state"),
        (None, "adam", "no optimizer state"),
    ],
)
def test_missing_or_different_state_changes_nothing(backend, path, saved, loaded, message):
    source, run = Run(backend, saved or "sgd"), Run(backend, loaded, seed=1).train(range(1))
    cuembed.save(path, source.tables, source.optimizer if saved else None)
    before = run.bits()
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        run.load(path)
    assert run.bits() == before


def test_state_goes_by_the_names_of_the_call(backend, path):
    source = Run(backend, "adagrad").train(range(2))
    source.save(path)
    item, user = backend.nans(SHAPES["item"]), backend.nans(SHAPES["user"])
    optimizer = optim.Adagrad(cuembed.TableSet([item, user], mode="sum"), 0.01)
    cuembed.load(path, {"user": user, "item": item}, optimizer)
    assert backend.get(optimizer.state_dict()["0.sum"]).tobytes() == source.bits()["item.sum"]
    assert backend.get(optimizer.state_dict()["1.sum"]).tobytes() == source.bits()["user.sum"]


def test_an_optimizer_of_some_tables_and_of_a_detached_parameter(pytorch, path):
    trained = pytorch.xp.nn.Parameter(pytorch.put(counting_table()))
    tables = {"frozen": pytorch.put(counting_table()), "trained": trained}
    cuembed.save(path, tables, optim.Adagrad(trained.detach(), 0.01))
    sums = [key for key in safetensors.numpy.load_file(path) if key.endswith(".sum")]
    assert sums == ["__optimizer__.trained.sum"]


def test_a_tied_table_may_come_in_any_order(path):
    table = counting_table()
    optimizer = optim.Adagrad(table, 0.01)
    cuembed.save(path, {"input": table, "output": table}, optimizer)
    table[...] = 0
    cuembed.load(path, {"output": table, "input": table}, optimizer)
    assert_matches(table, counting_table())


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
def test_an_optimizer_of_other_tables_is_refused(path, call):
    with pytest.raises(ValueError, match=r"optimizer updates a table .* not among those given"):
        call(path, counting_table(), optim.SGD(counting_table(), 0.01))


def test_tables_may_have_the_names_of_the_state(backend, path):
    shapes = dict.fromkeys(["step", "seed", "lr", "a", "a.sum", "optimizer.step", ""], (4, 2))
    source = Run(backend, "adagrad", shapes=shapes, seed=3).train(range(2))
    source.save(path)
    run = Run(backend, "adagrad", shapes=shapes).load(path)
    assert run.bits() == source.bits()
    for name, table in source.named.items():
        assert_matches(backend.get(run.named[name]), backend.get(table))


def test_a_captured_graph_goes_on_from_what_is_loaded(torch_gpu, path):
    table = torch_gpu.put(counting_table())
    optimizer = optim.Adam(table, 0.5)
    indices, gradient = torch_gpu.put([[1, 4]]), torch_gpu.put(np.ones((1, 4), np.float32))

    def step():
        optimizer.step(gradient, cuembed.transpose(indices, num_rows=6, mode="sum"))

    step()
    cuembed.save(path, table, optimizer)
    step()
    expected = torch_gpu.get(table)
    _, replay = torch_gpu.capture(torch_gpu.new_stream(), step)
    replay()
    cuembed.load(path, table, optimizer)
    replay()
    torch_gpu.wait()
    assert_matches(torch_gpu.get(table), expected)
    assert torch_gpu.get(optimizer.state_dict()["step"]) == 2


def test_a_version_1_file(mutable, path):
    shapes = {"user": (6, 4), "item": (3, 2)}
    run = Run(mutable, "adam", "bfloat16", shapes).load(VERSION_1)
    state = {key: mutable.get(array) for key, array in run.optimizer.state_dict().items()}
    assert (state["step"], state["seed"]) == (7, 2**40 + 5)
    for sign, (name, shape) in zip((1, -1), shapes.items(), strict=True):
        values = sign * np.arange(1, np.prod(shape) + 1).reshape(shape)
        assert_matches(mutable.get(run.named[name]), values)
        assert_matches(state[f"{name}.exp_avg"], values / 8)
        assert_matches(state[f"{name}.exp_avg_sq"], values**2 / 64)
