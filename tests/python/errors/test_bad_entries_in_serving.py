"""On a GPU, inference gives NaN for a bad entry, and no error is lost when the process ends."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.ops.batches import counting_table
from support.ops.checks import assert_rows, reported
from support.tables.caches import cache_on

import cuembed
import cuembed.torch as ct

NAN = np.nan


def table_on(gpu, kind, dtype="float32"):
    if kind == "cached":
        return cache_on(gpu, counting_table(), 2)
    table = gpu.put(counting_table(), dtype)
    return cuembed.quantize(table, "int8") if kind == "quantized" else table


# The second of three bags has a bad index that is not its first. The third is padding.
BAGS = {
    "fixed": {"indices": [[0, 1], [2, 6], [-1, -1]]},
    "csr": {"indices": [1, 0, 2, -2, -1], "offsets": [0, 2, 4, 5]},
    "partial": {"indices": [77, 1, 0, 2, 6, 99], "offsets": [1, 3, 5, 5], "partial": True},
    "coo": {"indices": [2, 1, 6, 0], "bag_ids": [1, 0, 1, 0], "batch_size": 3},
}


def given(gpu, bags):
    return {key: gpu.put(own) if isinstance(own, list) else own for key, own in bags.items()}


@pytest.mark.parametrize("as_set", [False, True])
@pytest.mark.parametrize("kind", ["plain", "cached", "quantized"])
@pytest.mark.parametrize(("mode", "first"), [("sum", 3), ("mean", 1.5), ("max", 2)])
@pytest.mark.parametrize("layout", BAGS)
def test_only_the_bag_with_a_bad_index_is_nan(gpu, layout, mode, first, kind, as_set):
    table, options = table_on(gpu, kind), given(gpu, BAGS[layout]) | {"padding_idx": -1}
    options |= {} if kind == "quantized" else {"nan_if_bad": True}
    with reported(IndexError, "out of range"):
        if as_set:
            out = cuembed.TableSet([table], mode=mode).forward(**options)
        else:
            out = cuembed.forward(table, mode=mode, **options)
    assert_rows(gpu, out, [first, NAN, 0])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_any_call_under_inference_mode(torch_gpu, dtype):
    table, rows = table_on(torch_gpu, "plain", dtype), torch_gpu.put([1, 6])
    for call in (
        lambda: cuembed.forward(table, rows, mode="concat"),
        lambda: cuembed.TableSet([table], mode="concat").forward(rows[None]),
        lambda: cuembed.group_index_select([table], [rows])[0],
        lambda: ct.group_index_select([table], [rows])[0],
        lambda: ct.embedding(rows, table),
        lambda: ct.embedding_bag(rows[:, None], table),
    ):
        for is_inference in (True, False):
            with reported(IndexError, "index 6"), torch.inference_mode(is_inference):
                out = call()
            assert_rows(torch_gpu, out, [2, NAN if is_inference else 0])


def test_in_a_set_only_that_features_columns(gpu):
    tables = [gpu.put(counting_table(2, 9)), gpu.put(counting_table(3, 4))]
    # Index 5 is bad for the second table alone.
    values, offsets = gpu.put([5, 5, 0, 5]), gpu.put([0, 1, 2, 3, 4])
    with reported(IndexError, "of feature 1"):
        out = cuembed.TableSet(tables, mode="sum").forward(values, offsets, nan_if_bad=True)
    np.testing.assert_array_equal(gpu.get(out), [[6, 6, 1, 1, 1], [6, 6, NAN, NAN, NAN]])


@pytest.mark.parametrize(
    "cuts",
    [{"offsets": [0, 2, 1, 3]}, {"offsets": [0, 1, 2, 2]}, {"bag_ids": [0, 9, 1], "batch_size": 3}],
)
def test_a_bad_offset_or_bag_id_spoils_every_bag(gpu, cuts):
    options = given(gpu, cuts | {"indices": [0, 1, 2]})
    with reported(ValueError, "at position"):
        out = cuembed.forward(table_on(gpu, "plain"), mode="sum", nan_if_bad=True, **options)
    assert_rows(gpu, out, [NAN] * 3)


def test_a_large_batch_and_a_second_error_before_the_first_is_collected(torch_gpu):
    table, indices = table_on(torch_gpu, "plain"), torch.zeros(300_000, 8, dtype=int, device="cuda")
    other = indices.clone()
    indices[::1001, 5], other[-1, -1] = 6, -1
    with reported(IndexError, "out of range"):
        torch_gpu.spin()
        outs = [
            cuembed.forward(table, own, mode="sum", nan_if_bad=True) for own in (indices, other)
        ]
    for out, own in zip(outs, (indices, other), strict=True):
        assert_rows(torch_gpu, out, np.where(torch_gpu.get(own).any(1), NAN, 8))


def module_of(kind, table):
    if kind == "collection":
        model = ct.EmbeddingBagCollection({"t": table}, mode="sum")
        offsets = torch.arange(3, device="cuda")
        return model, lambda run, rows: run(ct.KeyedBags(["t"], rows, offsets)).values()
    model = getattr(ct, kind).from_pretrained(table, freeze=False)
    return model, lambda run, rows: run(rows if kind == "Embedding" else rows[:, None])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag", "collection"])
def test_a_module_in_eval_mode_without_grad(torch_gpu, kind, compiles):
    model, call = module_of(kind, table_on(torch_gpu, "plain"))
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    for training, has_grad in [(False, False), (False, True), (True, False), (True, True)]:
        model.train(training)
        with reported(IndexError, "index 6"), torch.set_grad_enabled(has_grad):
            out = call(run, torch_gpu.put([1, 6]))
        assert_rows(torch_gpu, out.detach(), [2, 0 if training or has_grad else NAN])


def test_an_exported_program_and_a_graph(torch_gpu):
    model, rows = (
        module_of("Embedding", table_on(torch_gpu, "plain"))[0].eval(),
        torch_gpu.put([1, 2]),
    )
    program = torch.export.export(model, (rows,)).module()
    with torch.no_grad(), torch.device("cuda"):
        replayed, replay = torch_gpu.capture(torch_gpu.new_stream(), lambda: model(rows))
        rows[1] = 6
        torch_gpu.wait()
        with reported(IndexError, "index 6"):
            replay()
        with reported(IndexError, "index 6"):
            out = program(rows)
    for each in (replayed, out):
        assert_rows(torch_gpu, each, [2, NAN])


def ending_of(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


LOOKUP = """
import atexit, multiprocessing, sys, torch, cuembed.torch
def look_up():
    bag = cuembed.torch.EmbeddingBag(6, 1, device="cuda")
    print(bag(torch.tensor([[9]], device="cuda")).tolist())
"""


@pytest.mark.parametrize(
    "ending",
    [
        "look_up()",
        "look_up(); sys.exit(0)",
        "(p := multiprocessing.get_context('fork').Process(target=look_up)).start(); p.join(); "
        "sys.exit(p.exitcode)",
    ],
    ids=["the end", "exit", "a forked worker"],
)
def test_an_error_that_nobody_has_collected_fails_the_process(torch_gpu, ending):
    status, out, errors = ending_of(LOOKUP + ending)
    assert (status, out) == (1, "[[0.0]]\n")
    assert errors.count("index 9 at position 0 is out of range") == 1


def test_a_collected_one_does_not(torch_gpu):
    ending = "look_up()\ntry: cuembed.synchronize()\nexcept IndexError: pass"
    status, _, errors = ending_of(LOOKUP + ending)
    assert status == 0 and "index 9" not in errors


def test_nor_does_python_end_early_for_one(jax_target):
    status, out, errors = ending_of(f"""
import atexit
atexit.register(print, "the last handler")
import jax, cuembed.jax
table = jax.device_put(jax.numpy.ones((6, 1)), jax.devices("{jax_target.device.platform}")[0])
results = cuembed.jax.embedding_bag(table, [[9]], mode="sum", return_transpose=True)
""")
    assert (status, out) == (1, "the last handler\n")
    assert "never collected: IndexError: forward: index 9" in errors
