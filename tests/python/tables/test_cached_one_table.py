"""A cached table has one truth, whichever way it is read or written."""

import copy
import io
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.tables.caches import cache_on, look_up

import cuembed
import cuembed.torch as ct

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NINES = torch.full((6, 4), 9.0)


class Trained:
    """A zero table whose row 3 has been looked up and trained once."""

    def __init__(self, target, host, kind=ct.optim.SGD):
        self.host, self.rows = host, target.put([[3]])
        self.cached = cache_on(target, host, 2)
        self.module = ct.EmbeddingBag.from_pretrained(self.cached, freeze=False, mode="sum")
        self.optimizer = kind(self.module.parameters(), 1)
        self.train()

    def train(self):
        self.optimizer.zero_grad()
        self.module(self.rows).sum().backward()
        self.optimizer.step()

    def row(self):
        return self.module(self.rows)[0, 0].item()


@pytest.fixture(params=["numpy", "tensor"])
def trained(request, pytorch):
    host = np.zeros((6, 4), np.float32)
    return Trained(pytorch, host if request.param == "numpy" else torch.from_numpy(host))


def in_place_dcp(trained, state, path):
    dcp.save({"weight": NINES}, checkpoint_id=path.parent / "dcp")
    dcp.load(state, checkpoint_id=path.parent / "dcp")


def in_inference_mode(trained, state, path):
    with torch.inference_mode():
        trained.module.state_dict()["weight"].fill_(9)


WRITES = {
    "load a state dict": lambda _, state, path: cuembed.load(path, state),
    "load the weight": lambda own, _, path: cuembed.load(path, {"weight": own.module.weight}),
    "load the host's": lambda own, _, path: cuembed.load(path, {"weight": own.host}),
    "dcp": in_place_dcp,
    "copy": lambda _, state, __: state["weight"].copy_(NINES),
    "a view": lambda _, state, __: state["weight"].data.view(-1)[12:16].fill_(9),
    "an item": lambda _, state, __: state["weight"].__setitem__(3, 9),
    "out": lambda _, state, __: torch.add(NINES, 0, out=state["weight"]),
    "numpy": lambda _, state, __: state["weight"].numpy().fill(9),
    "inference mode": in_inference_mode,
    "data": lambda own, *_: setattr(own.module.weight, "data", NINES.to(own.rows.device)),
    "load_state_dict": lambda own, *_: own.module.load_state_dict({"weight": NINES}),
    "a call's out": lambda own, *_: cuembed.forward(NINES, range(6), mode="concat", out=own.host),
    "an add": lambda own, *_: cuembed.group_index_add([own.host], [[3]], [[[11.0] * 4]]),
    "an optimizer": lambda own, *_: cuembed.optim.SGD(own.host, 1).apply(NINES * 0 - 11),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_cache(trained, write, tmp_path):
    cuembed.save(path := tmp_path / "nines", {"weight": NINES})
    state = trained.module.state_dict()
    trained.train()
    WRITES[write](trained, state, path)
    assert trained.row() == 9
    trained.cached.flush()
    assert trained.host[3, 0] == 9


def through_torch_save(given):
    file = io.BytesIO()
    torch.save(given, file)
    file.seek(0)
    loaded = torch.load(file)
    assert type(loaded) is torch.Tensor
    return loaded


def through_save(given, path):
    cuembed.save(path, given)
    return safetensors.torch.load_file(path)["table"]


READS = {
    "an earlier state dict": lambda _, held, __: held,
    "tolist": lambda own, *_: np.array(own.module.weight.tolist()),
    "a deep copy": lambda _, held, __: copy.deepcopy(held),
    "torch.save": lambda _, held, __: through_torch_save(held),
    "safetensors": lambda _, held, __: safetensors.torch.load(safetensors.torch.save({"": held}))[
        ""
    ],
    "save of that": lambda _, held, path: through_save(held, path),
    "save of the host's": lambda own, _, path: through_save(own.host, path),
    "save of a part": lambda own, _, path: through_save(own.host[:5], path),
    "quantize": lambda own, *_: cuembed.quantize(own.host, "int8").dequantize(),
    "forward": lambda own, *_: cuembed.forward(own.host, range(6), mode="concat"),
    "gemv": lambda own, *_: cuembed.gemv(own.host.T, [0, 0, 0, 1, 0, 0])[None][[0] * 6],
}


@pytest.mark.parametrize("read", READS)
def test_a_read_sees_the_cache(trained, read, tmp_path):
    held = trained.module.state_dict()["weight"]
    trained.train()
    assert READS[read](trained, held, tmp_path / "file")[3, 0] == -2


def test_a_view_that_is_kept_stays_the_table(trained):
    row = trained.module.weight.detach()[3]
    trained.train()
    assert row[0] == -2
    row += 11
    assert trained.row() == 9


def test_a_set_and_a_second_cache_see_it_too(pytorch):
    trained = Trained(pytorch, np.zeros((6, 4), np.float32))
    plain, second = cuembed.TableSet([trained.host], mode="sum"), cache_on(pytorch, trained.host, 2)
    for expected in (-1, -2, -3):
        assert look_up(pytorch, second, [3])[0, 0] == expected
        trained.train()
        assert plain.forward([[3]])[0, 0] == expected - 1


def test_reading_leaves_the_rows_cached(trained):
    through_torch_save(trained.module.state_dict()["weight"])
    misses = trained.cached.stats()["misses"]
    assert trained.row() == -1 and trained.cached.stats()["misses"] == misses


def test_the_optimizers_state_has_one_truth_too(pytorch):
    trained = Trained(pytorch, torch.zeros(6, 4), ct.optim.Adagrad)
    state = trained.optimizer.state[trained.module.weight]
    trained.train()
    assert state["sum"][3, 0] == 2
    state["sum"].fill_(15)
    before = trained.row()
    trained.train()
    assert trained.row() == pytest.approx(before - 0.25)


def test_what_would_part_the_table_from_its_cache_is_refused(trained):
    weight, held = trained.module.weight, trained.module.state_dict()["weight"]
    for action in (
        trained.module.share_memory,
        held.share_memory_,
        lambda: setattr(weight, "data", torch.ones(2, 2)),
        lambda: setattr(held, "data", NINES),
        lambda: weight.detach().set_(NINES),
    ):
        with pytest.raises(TypeError, match="cached table"):
            action()
    assert trained.row() == -1


def test_no_other_library_gets_a_null_pointer(trained):
    weight = trained.module.weight
    with pytest.raises(BufferError, match="no memory of its own"):
        torch.from_dlpack(weight.detach())
    for stand_in in (weight, weight.grad):
        assert not hasattr(stand_in, "__cuda_array_interface__")
        assert stand_in.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("change", ["step", "load_state_dict", "host"])
def test_a_change_between_forward_and_backward_is_an_error_as_for_a_plain_table(trained, change):
    weights = torch.ones(1, 1, device=trained.rows.device, requires_grad=True)
    out = trained.module(trained.rows, per_sample_weights=weights)
    trained.module.state_dict()["weight"].sum()
    out.sum().backward(retain_graph=True)
    if change == "step":
        trained.optimizer.step()
    elif change == "host":
        WRITES["an add"](trained)
    else:
        trained.module.load_state_dict({"weight": NINES})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


KILLED = """
import os, signal, sys, numpy as np, cuembed
host = np.lib.format.open_memmap(sys.argv[1], "w+", "f4", (999, 2))
cached = cuembed.CachedTable(host, 64, "cpu")
optimizer = cuembed.optim.SGD(cached, 1)
for step in range(500):
    out, t = cuembed.forward(cached, [0, step + 1], mode="concat", return_transpose=True)
    optimizer.step(np.ones_like(out), t)
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_killed_process_leaves_its_file_at_most_64_updates_behind(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "table.npy"])
    assert done.returncode == -signal.SIGTERM
    table = np.load(tmp_path / "table.npy")
    assert table[0, 0] <= -436 and (table[1:437] == -1).all()
