"""The table of GPU tunings, the script that writes it, and results under other tunings."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import cuembed
from cuembed import _core


def pop_support_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "support"]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def tune(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    # The benchmarks have a `support` package of their own.
    of_tests = pop_support_modules()
    try:
        return importlib.import_module("tune")
    finally:
        pop_support_modules()
        sys.modules.update(of_tests)


def test_the_script_writes_an_entry_as_the_module_has_it(tune):
    header = tune.TABLE.read_text()
    assert tune.with_entry(header, _core.tuning_for(90), "NVIDIA H100 80GB HBM3") == header


def test_the_script_keeps_other_entries_in_order(tune):
    header = tune.TABLE.read_text()
    before = [match[0] for match in tune.ENTRY.finditer(header)]
    knobs = _core.tuning_for(90)
    for capability in (900, 10, 900):
        header = tune.with_entry(header, knobs | {"capability": capability}, "another")
    entries = list(tune.ENTRY.finditer(header))
    assert [entries[0][1], entries[-1][1]] == ["10", "900"]
    assert [match[0] for match in entries[1:-1]] == before


@pytest.mark.parametrize("factor", [0.125, 0.5, 2, 8])
@pytest.mark.parametrize("batch", [300, 20_000])
def test_any_tuning_gives_the_right_results(torch_gpu, tune, factor, batch):
    torch = pytest.importorskip("torch")
    knobs = _core.tuning_for(90)
    scaled = {}
    for name, number in knobs.items():
        low, high = tune.LIMITS.get(name.split(".")[-1], (1, 1 << 30))
        scaled[name] = int(np.clip(number * factor, low, high))

    # Small integers, so that every order of the sums gives the same.
    table = torch.randint(-4, 5, (70_000, 136), device="cuda").float()
    indices = torch.randint(len(table), (batch, 9), device="cuda")
    grad_output = torch.randint(-4, 5, (batch, 136), device="cuda").float()
    gradient = torch.zeros_like(table).index_add_(
        0, indices.flatten(), grad_output.repeat_interleave(9, dim=0)
    )
    pooled, descended = table[indices].sum(dim=1), table - gradient
    offsets = torch.arange(batch + 1, device="cuda") * 9
    _core.use_tuning(scaled)
    try:
        out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
        assert torch.equal(out, pooled)
        assert torch.equal(cuembed.forward(table, indices.flatten(), offsets, mode="sum"), pooled)
        assert torch.equal(cuembed.backward(grad_output, t), gradient)
        cuembed.optim.SGD(table, 1).step(grad_output, t)
        assert torch.equal(table, descended)
    finally:
        _core.use_tuning(knobs)
