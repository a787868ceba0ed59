"""Dynamic tables in the PyTorch modules: what they admit, and what they refuse."""

import copy
import gc
import weakref

import pytest
import torch
from support.pytorch.dynamic_models import (
    ROWS,
    WIDTH,
    batch,
    dynamic_model,
    dynamic_weights,
    new_table,
    optimizer_for,
    raw,
    rows_of,
    train,
)
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct


def sizes(model):
    return [len(weight.table) for weight in dynamic_weights(model).values()]


def trainable(target, **options):
    table = new_table(target.device, **options)
    module = ct.Embedding.from_pretrained(table, freeze=False)
    return table, module, ct.optim.SGD(module.parameters(), lr=1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_admits_only_in_training_whatever_the_grad_mode(pytorch, mode):
    model, reference = dynamic_model(pytorch.device), dynamic_model(pytorch.device)
    inputs = batch(pytorch.device, 0)
    with mode():
        model.eval()(*inputs)
        assert sizes(model) == [0] * 5
        found = model.train()(*inputs)
    assert_close(found, reference(*inputs))
    assert sizes(model) == sizes(reference)
    assert min(sizes(model)) > 0


def test_a_frozen_table_admits_nothing_beside_one_that_does(pytorch):
    model = dynamic_model(pytorch.device)
    optimizer = optimizer_for(model)
    train(model, optimizer, pytorch.device, [0])
    frozen = [model.tokens.weight, model.pooled.embedding_bags["users"].weight]
    before, counts = copy.deepcopy(frozen), sizes(model)
    for weight in frozen:
        weight.requires_grad_(False)
    train(model, optimizer, pytorch.device, [1, 2])
    assert [now > old for now, old in zip(sizes(model), counts, strict=True)] == [0, 1, 0, 1, 1]
    ids = raw(torch.arange(ROWS, device=pytorch.device))
    assert all(rows_of(a, ids).equal(rows_of(b, ids)) for a, b in zip(frozen, before, strict=True))
    model.requires_grad_()(*batch(pytorch.device, 1))
    assert sizes(model)[2] > counts[2]


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_known_ids_still_train_in_eval(pytorch, mode):
    table = new_table(pytorch.device)
    table.assign(pytorch.put([7]), torch.ones(1, WIDTH, device=pytorch.device))
    module = ct.EmbeddingBag.from_pretrained(table, freeze=False, mode=mode).eval()
    optimizer = ct.optim.SGD(module.parameters(), lr=0.25)
    module(pytorch.put([[7, 8]])).sum().backward()
    optimizer.step()
    assert rows_of(module.weight, pytorch.put([7, 8]))[:, 0].tolist() == [0.75, 0]


def test_the_functions_admit_where_they_give_a_gradient(pytorch):
    table, module, _ = trainable(pytorch)
    ct.embedding(pytorch.put([1]), table)
    with torch.no_grad():
        ct.embedding(pytorch.put([2]), module.weight)
    ct.embedding_bag(pytorch.put([[3, -1]]), module.weight, padding_idx=-1)
    assert table.ids().tolist() == [3]


def test_new_rows_depend_on_the_tables_name_in_its_collection(pytorch):
    def first_rows(names):
        tables = ct.EmbeddingCollection({name: new_table(pytorch.device) for name in names})
        results = tables(ct.KeyedBags.from_dict({"a": [5], "b": [5]}).to(pytorch.device))
        return [results[name].values() for name in "ab"]

    assert_close(first_rows("ab"), first_rows("ba"), rtol=0, atol=0)
    assert not torch.equal(*first_rows("ab"))


def test_hashes_past_int64_are_ids(pytorch):
    table = new_table(pytorch.device)
    tables = ct.EmbeddingBagCollection({"a": table}, mode="sum")
    tables(ct.KeyedBags.from_dict({"a": [[2**64 - 1, 2**63], [-1, 0]]}).to(pytorch.device))
    assert table.ids().tolist() == [-(2**63), -1, 0]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_bad_offsets_admit_nothing(pytorch, one_by_one):
    tables = ct.EmbeddingBagCollection(
        {name: new_table(pytorch.device) for name in "ab"}, mode="sum"
    )
    tables.embedding_bags["a"].scale_grad_by_freq = one_by_one
    with pytest.raises(ValueError, match="offset"):
        tables(ct.KeyedBags(["b", "a"], pytorch.put([4, 5]), pytorch.put([0, 1, 3])))
        cuembed.synchronize()
    assert sizes(tables) == [0, 0]


@pytest.mark.parametrize("way", ["plain", "cleared late", "clamped", "by frequency"])
def test_admission_counts_steps_and_not_lookups(pytorch, way):
    table, module, optimizer = trainable(pytorch, admit_after=3, admission_counters=256)
    module.scale_grad_by_freq, found = way == "by frequency", []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (module(pytorch.put([9, 9])) + module(pytorch.put([9, 9]))).sum()
        if way == "cleared late":
            optimizer.zero_grad()
        loss.backward()
        if way == "clamped":
            torch.nn.utils.clip_grad_value_(module.parameters(), 1)
        optimizer.step()
        found.append(len(table))
    assert found == [0, 0, 1]


def test_a_skipped_step_leaves_its_rows_free_to_be_evicted(pytorch):
    table, module, optimizer = trainable(pytorch, max_rows=2)
    scaler = torch.amp.GradScaler(pytorch.device)
    first = module(pytorch.put([1, 2]))
    scaler.scale(first.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert module(pytorch.put([1, 2])).equal(first)
    assert not module(pytorch.put([3])).any()
    optimizer.zero_grad()
    module(pytorch.put([3, 4]))
    assert table.ids().tolist() == [3, 4]


@pytest.mark.parametrize("way", ["module", "collection", "compiled"])
def test_zero_grad_between_forward_and_backward_keeps_the_rows(pytorch, way):
    table, module, _ = trainable(pytorch, max_rows=2)
    tables = ct.EmbeddingCollection({"t": module.weight})
    optimizer, run = ct.optim.SGD(module.parameters(), 1), module
    if way == "compiled":
        torch.compiler.reset()
        run = torch.compile(module, fullgraph=True, backend="aot_eager")

    def loss(ids):
        if way == "collection":
            bags = ct.KeyedBags.from_dict({"t": ids}).to(pytorch.device)
            return tables(bags)["t"].values().sum()
        return run(pytorch.put(ids)).sum()

    first = loss([1, 2])
    optimizer.zero_grad()
    first.backward()
    loss([3, 4]).backward()
    optimizer.step()
    assert table.ids().tolist() == [1, 2]
    skipped = loss([1, 2])
    skipped.backward()
    optimizer.zero_grad()
    loss([3, 4])
    optimizer.zero_grad()
    loss([5, 6])
    assert table.ids().tolist() == [5, 6]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_gradient_never_reaches_the_id_that_took_its_row(pytorch, is_edited):
    table, module, optimizer = trainable(pytorch)
    module(pytorch.put([1])).sum().backward()
    assert module.weight.grad.abs().max() == 1
    if is_edited:
        module.weight.grad.clamp_(-0.5, 0.5)
    table.remove(pytorch.put([1]))
    before = module(pytorch.put([2]))
    with pytest.raises((RuntimeError, ValueError, KeyError), match=r"evicted|removed"):
        optimizer.step()
        cuembed.synchronize()
    assert module(pytorch.put([2])).equal(before)


def test_the_queued_gradient_is_reduced_but_never_dense(pytorch):
    _, module, optimizer = trainable(pytorch)
    module(pytorch.put([5, -5, 5])).sum().backward()
    grad = module.weight.grad
    assert grad.shape == module.weight.shape == (0, WIDTH)
    assert (grad.sum(), grad.max(), grad.isfinite().all()) == (12, 2, True)
    assert grad.norm().item() == pytest.approx(20**0.5)
    for read in (grad.to_dense, grad.mean, lambda: grad[:1], lambda: grad.sum(1)):
        with pytest.raises(RuntimeError, match="no dense or sparse gradient"):
            read()
    optimizer.zero_grad(set_to_none=False)
    assert grad.norm() == 0


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_backward_needs_a_fused_optimizer(pytorch, sparse, is_compiled):
    torch.compiler.reset()
    lone = ct.Embedding.from_pretrained(new_table(pytorch.device), freeze=False, sparse=sparse)
    tables = {"a": (9, WIDTH), "b": new_table(pytorch.device)}
    pooled = ct.EmbeddingBagCollection(tables, mode="sum", sparse=sparse, device=pytorch.device)
    bags = ct.KeyedBags.from_dict({"a": [1], "b": [2]}).to(pytorch.device)
    for run in (lambda: lone(bags.values()), lambda: pooled(bags).values()):
        out = (torch.compile(run, fullgraph=True, backend="aot_eager") if is_compiled else run)()
        with pytest.raises(RuntimeError, match=r"an optimizer from cuembed\.torch\.optim"):
            out.sum().backward()


def test_what_needs_row_numbers_says_why_it_cannot_run(pytorch):
    table, module, optimizer = trainable(pytorch)
    ids, weight = pytorch.put([1]), module.weight
    module(ids).sum().backward()
    for error, message, action in [
        (TypeError, "no fixed numbers", torch.optim.SGD([weight], 1).step),
        (TypeError, "no fixed numbers", torch.optim.AdamW([weight]).step),
        (TypeError, "no fixed numbers", lambda: torch.optim.Adagrad([weight])),
        (TypeError, "no fixed numbers", module.reset_parameters),
        (RuntimeError, "no fixed numbers", lambda: torch.autograd.grad(module(ids).sum(), weight)),
        (RuntimeError, "no fixed", lambda: module(ids).sum().backward(create_graph=True)),
        (NotImplementedError, "max_norm", lambda: ct.embedding(ids, weight, max_norm=1)),
        (TypeError, "quantize_tables", lambda: torch.export.export(module, (ids,))),
        (TypeError, "between processes", lambda: module.cpu().share_memory()),
        (TypeError, "meta device", lambda: module.to("meta")),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert optimizer.param_groups[0]["params"][0].table is table
    assert table.ids().tolist() == [1]


def test_the_tables_are_freed_with_the_model(pytorch):
    model = dynamic_model(pytorch.device)
    train(model, optimizer_for(model), pytorch.device, [0, 1])
    tables = [weakref.ref(weight.table) for weight in dynamic_weights(model).values()]
    del model
    # The optimizer goes first, and only then lets go of its parameters.
    gc.collect(), gc.collect()
    assert [table() for table in tables] == [None] * 5


def test_a_trained_model_is_quantized_stored_and_exported(pytorch):
    model, inputs = dynamic_model(pytorch.device), batch(pytorch.device, 9)
    train(model, optimizer_for(model), pytorch.device, [0, 1])
    served = ct.quantize_tables(
        copy.deepcopy(model).eval(), dict.fromkeys(dynamic_weights(model), "int8")
    )
    for weight in dynamic_weights(model).values():
        small = cuembed.quantize(weight.table, "int8")
        weight.table.assign(small.ids, small.dequantize())
    expected = model.eval()(*inputs)
    assert_close(served(*inputs), expected)
    empty = ct.quantize_tables(
        dynamic_model(pytorch.device), dict.fromkeys(dynamic_weights(model), "int8")
    )
    empty(*inputs)
    empty.load_state_dict(served.state_dict())
    assert {"tokens.weight.ids", "tokens.weight.int8"} <= empty.state_dict().keys()
    assert_close(copy.deepcopy(empty).cpu()(*batch("cpu", 9)), expected.cpu())
    program = torch.export.export(empty.eval(), inputs).run_decompositions()
    assert_close(program.module()(*inputs), expected)


def test_what_was_made_on_an_empty_quantized_table_refuses_it_after_a_load(pytorch, tmp_path):
    table, ids, path = new_table(pytorch.device), pytorch.put([[5]]), tmp_path / "table"
    empty = cuembed.quantize(table, "int8")
    table.assign(ids, torch.ones(1, 1, table.width, device=pytorch.device))
    cuembed.save(path, cuembed.quantize(table, "int8"))
    too_early = cuembed.TableSet([empty], mode="sum")
    cuembed.load(path, empty)
    with pytest.raises(ValueError, match="has moved to other memory"):
        too_early.forward(ids)
    assert cuembed.TableSet([empty], mode="sum").forward(ids).tolist() == [[1] * table.width]
    assert ct.EmbeddingBag.from_pretrained(empty, mode="sum")(ids).tolist() == [[1] * table.width]


def quantized_module(pytorch, ids, value):
    table = new_table(pytorch.device)
    rows = torch.full((len(ids), table.width), value, device=pytorch.device)
    table.assign(pytorch.put(ids, "int64"), rows)
    return ct.quantize_tables(ct.Embedding.from_pretrained(table), "int8")


def test_no_load_gives_a_quantized_table_ids_that_its_module_would_miss(pytorch, tmp_path):
    newer, path = quantized_module(pytorch, [5], 2.0), tmp_path / "table"
    cuembed.save(path, newer.weight)
    empty = cuembed.quantize(new_table(pytorch.device), "int8")
    served = ct.Embedding.from_pretrained(empty)
    for target in (empty, served.weight.table, copy.deepcopy(served).weight.table):
        with pytest.raises(ValueError, match="give load the module"):
            cuembed.load(path, target)
    with pytest.raises(ValueError, match="use the module, or the weight itself"):
        cuembed.load(path, served.weight.data)
    with pytest.raises(ValueError, match="use the module, or the weight itself"):
        served.weight.data.copy_(newer.weight)
    served.weight.copy_(newer.weight)
    assert served(pytorch.put([5])).tolist() == [[2] * empty.shape[1]]


def test_newer_quantized_rows_of_the_same_ids_are_written_in_place(pytorch):
    served, ids = quantized_module(pytorch, [5, 9], 1.0), pytorch.put([9])
    served.weight.data.copy_(quantized_module(pytorch, [5, 9], 2.0).weight.data)
    assert served(ids).unique().tolist() == [2]
    with torch.inference_mode():
        served = quantized_module(pytorch, [5, 9], 1.0)
    table = served.weight.table
    served.load_state_dict(quantized_module(pytorch, [5, 9], 3.0).state_dict())
    assert cuembed.forward(table, ids, mode="concat").unique().tolist() == [3]


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_modules_of_one_quantized_table_take_other_ids_together(pytorch, tmp_path, is_unpickled):
    files = pytest.importorskip("safetensors.torch")

    def towers(ids, value):
        table = quantized_module(pytorch, ids, value).weight.table
        return torch.nn.ModuleList(ct.Embedding.from_pretrained(table) for _ in range(2))

    served, apart, ids = towers([5], 1.0), towers([5], 1.0), pytorch.put([5, 9])
    if is_unpickled:
        torch.save(served, tmp_path / "pickle")
        served = torch.load(tmp_path / "pickle", weights_only=False)
    files.save_model(towers([7, 9], 2.0), tmp_path / "newer")
    files.load_model(served, tmp_path / "newer")
    assert [own(ids)[:, 0].tolist() for own in (*served, apart[0])] == [[0, 2], [0, 2], [1, 0]]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_quantized_table_takes_no_other_ids_while_a_graph_reads_it(torch_gpu, is_compiled):
    served, ids = quantized_module(torch_gpu, [5], 1.0), torch_gpu.put([5])
    call = torch.compile(served, backend="aot_eager", fullgraph=True) if is_compiled else served
    newer, graph = quantized_module(torch_gpu, [5, 9], 3.0).state_dict(), torch.cuda.CUDAGraph()
    call(ids)
    with torch.cuda.graph(graph):
        out = call(ids)
    with pytest.raises(RuntimeError, match="delete the graph"):
        served.load_state_dict(newer)
    served.load_state_dict(quantized_module(torch_gpu, [5], 2.0).state_dict())
    graph.replay()
    assert out.unique().tolist() == [2]
    torch.cuda.synchronize()
    del graph
    served.load_state_dict(newer)
    assert call(ids).unique().tolist() == [3]


def test_a_dynamic_table_trains_beside_a_quantized_one(pytorch):
    model = ct.quantize_tables(dynamic_model(pytorch.device), {"plain": "int8", "words": "int8"})
    reference = dynamic_model(pytorch.device)
    for name in ("pooled.embedding_bags.plain.weight", "sequences.embeddings.words.weight"):
        reference.get_parameter(name).requires_grad_(False).copy_(
            model.get_parameter(name).dequantize()
        )
    for own in (model, reference):
        train(own, optimizer_for(own), pytorch.device, [0, 1])
    assert_close(*(own.eval()(*batch(pytorch.device, 0)) for own in (model, reference)))


@pytest.mark.parametrize("kind", [ct.EmbeddingBagCollection, ct.EmbeddingCollection])
def test_a_steady_step_on_many_tables_does_not_wait_for_the_gpu(torch_gpu, kind):
    """Room for the whole batch in each of these tables would take 5 GB."""
    tables = {f"t{number}": cuembed.DynamicTable(128, device="cuda") for number in range(100)}
    collection = kind(tables) if kind is ct.EmbeddingCollection else kind(tables, mode="sum")
    optimizer = ct.optim.SGD(collection.parameters(), lr=0.1)
    offsets = torch.arange(0, 100_001, 10)
    batches = [
        ct.KeyedBags(list(tables), torch.arange(100_000) + 100 * i, offsets).to("cuda")
        for i in range(6)
    ]
    for number, inputs in enumerate(batches):
        if number == 3:
            torch_gpu.wait()
            for _ in range(20):
                torch_gpu.spin()
            (behind := torch.cuda.Event()).record()
        optimizer.zero_grad()
        out = collection(inputs)
        (out["t7"] if kind is ct.EmbeddingCollection else out).values().sum().backward()
        optimizer.step()
    assert not behind.query()
    assert len(tables["t99"]) == 1500
