"""torch.compile, torch.export and the operators that they record."""

import copy
import gc
import io
import weakref
from unittest import mock

import pytest
import torch
from support.pytorch.torch_models import (
    ROWS,
    Separate,
    assert_same_gradients,
    assert_same_parameters,
    assert_same_step,
    bags,
    batch,
    collection,
    keyed_bags,
    loss,
    twins,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuembed.torch import (
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedBags,
    clip_grad_norm_,
    convert,
    optim,
    quantize_tables,
)
from cuembed.torch._autograd import operators

OPS = torch.ops.cuembed


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"max_norm": 1.0}], ids=str)
def test_a_model_of_changing_sizes(pytorch, options):
    theirs, ours = twins(pytorch.device, **options)
    run = compiled(ours, dynamic=True)
    assert_same_step(ours, theirs, batch(pytorch.device), run)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(ours, theirs, batch(pytorch.device, 1, size=9, nnz=41), run)
    assert_same_parameters(ours, theirs)


class Lookups(nn.Module):
    """Nothing but lookups, so that Inductor has no kernel to build."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            [
                nn.Embedding(ROWS, 4, scale_grad_by_freq=True, max_norm=1.0),
                nn.EmbeddingBag(ROWS, 5, mode="max"),
                nn.EmbeddingBag(ROWS, 6, padding_idx=2, sparse=True),
                nn.EmbeddingBag(ROWS, 7, mode="sum"),
            ]
        )

    def forward(self, indices):
        return [table(indices) for table in self.tables]


def test_inductor(pytorch):
    theirs = Lookups().to(pytorch.device)
    ours = convert(copy.deepcopy(theirs))
    address = ours.tables[0].weight.data_ptr()
    for model, run, kind in (
        (ours, compiled(ours, "inductor"), optim.SGD),
        (theirs, theirs, torch.optim.SGD),
    ):
        optimizer = kind(model.tables[3].parameters(), 0.01)
        for seed in range(2):
            model.zero_grad()
            sum(out.square().sum() for out in run(batch(pytorch.device, seed)[0])).backward()
            optimizer.step()
    assert_same_gradients(ours, theirs)
    assert_same_parameters(ours, theirs)
    assert "queued" in repr(ours.tables[3].weight.grad)
    assert ours.tables[0].weight.data_ptr() == address


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_a_whole_model(torch_gpu, mode):
    theirs, ours = twins("cuda")
    for model, run, kind in (
        (ours, compiled(ours, "inductor", mode=mode), optim.SGD),
        (theirs, theirs, torch.optim.SGD),
    ):
        optimizers = kind([model.tokens.weight], 0.01), torch.optim.SGD([model.bags.weight], 0.01)
        for seed in range(4):
            model.zero_grad()
            loss(run, batch("cuda", seed)).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_same_parameters(ours, theirs)


def test_an_optimizer_made_after_compiling_is_fused(pytorch):
    theirs, ours = twins(pytorch.device)
    run, inputs = compiled(ours), batch(pytorch.device)
    assert_same_step(ours, theirs, inputs, run)
    for _ in range(2):
        optimizers = optim.SGD(ours.tables(), 0.01), torch.optim.SGD(theirs.tables(), 0.01)
        assert_same_step(ours, theirs, inputs, run)
        assert "queued" in repr(ours.bags.weight.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_parameters(ours, theirs)
    ours.zero_grad()
    torch.autograd.grad(loss(run, inputs), ours.gate)
    assert ours.bags.weight.grad is None


@pytest.mark.parametrize("sparse", [False, True])
def test_autograd_grad_returns_the_gradients_of_fused_tables(pytorch, sparse):
    theirs, ours = twins(pytorch.device, sparse=sparse)
    tables = collection(pytorch.device, sparse=sparse)
    optimizer = optim.SGD([*ours.tables(), *tables.parameters()], 0.01)
    inputs, features, separate = batch(pytorch.device), keyed_bags(pytorch.device), Separate(tables)
    run = compiled(lambda: loss(ours, inputs) + tables(features).values().square().sum())
    expected = loss(theirs, inputs) + separate(features).square().sum()
    wanted = [*ours.parameters(), *tables.parameters()]
    expected = torch.autograd.grad(expected, [*theirs.parameters(), *separate.parameters()])
    for chosen in (slice(None), slice(1, 2), slice(-1, None)):
        found = torch.autograd.grad(run(), wanted[chosen], materialize_grads=True)
        assert found[-1].is_sparse == sparse
        dense = ([own.to_dense() for own in each] for each in (found, expected[chosen]))
        assert_close(*dense, rtol=1e-4, atol=1e-5)
    assert all(table.grad is None for table in optimizer.param_groups[0]["params"])


@pytest.mark.parametrize(
    "clip", [nn.utils.clip_grad_norm_, clip_grad_norm_, nn.utils.clip_grad_value_]
)
def test_a_compiled_function_takes_a_whole_step_with_clipping(pytorch, clip):
    theirs, ours = twins(pytorch.device)
    tables = collection(pytorch.device)
    theirs.pooled, ours.pooled = Separate(tables), tables

    def step(model, optimizer, inputs, features):
        model.zero_grad()
        pooled = model.pooled(features)
        pooled = pooled.values() if model is ours else pooled
        (loss(model, inputs) + pooled.square().sum()).backward()
        clip(list(model.parameters()), 0.5)
        optimizer.step()

    fused = optim.SGD([*ours.tables(), *tables.parameters()], 0.1)
    plain = torch.optim.SGD([*theirs.tables(), *theirs.pooled.parameters()], 0.1)
    run = torch.compile(step, backend="aot_eager")
    for seed in range(3):
        given = batch(pytorch.device, seed), keyed_bags(pytorch.device, seed)
        run(ours, fused, *given)
        step(theirs, plain, *given)
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize("kind", ["dense", "sparse", "fused"])
def test_a_collection(pytorch, kind):
    ours = collection(pytorch.device, "mean", sparse=kind == "sparse")
    theirs = Separate(ours, sparse=kind == "sparse")
    optimizer = (optim.SGD if kind == "fused" else torch.optim.SGD)(ours.parameters(), 0.01)
    features = keyed_bags(pytorch.device, keys=["tag", "user", "other", "seen", "bought"])
    compiled(ours)(features).values().square().sum().backward()
    assert ("queued" in repr(ours.embedding_bags["tags"].weight.grad)) == (kind == "fused")
    theirs(features).square().sum().backward()
    assert_same_gradients(ours, theirs)
    optimizer.step()
    torch.optim.SGD(theirs.parameters(), 0.01).step()
    assert_same_parameters(ours, theirs)


def test_a_collection_trains_on_keys_in_any_order_without_copying_them(pytorch):
    ours, graphs = collection(pytorch.device), []
    theirs = Separate(ours)
    optimizers = optim.SGD(ours.parameters(), 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    whole = compiled(ours, lambda graph, _: graphs.append(graph) or graph)
    orders = ["tag", "user", "other", "seen", "bought"], ["bought", "seen", "user", "tag"]
    held = []
    for step, runs in enumerate([[whole], [whole, whole], [ours, whole], [whole, ours], [whole]]):
        for seed, run in enumerate(runs):
            features = keyed_bags(pytorch.device, seed, orders[(step + seed) % 2])
            run(features).values().square().sum().backward()
            theirs(features).square().sum().backward()
        if step % 2:
            held.append([model.embedding_bags["tags"].weight.grad for model in (ours, theirs)])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_parameters(ours, theirs)
    for found, expected in held:
        assert_close(found.to_dense(), expected)
    lookups = [n for own in graphs for n in own.graph.nodes if "set_lookup" in str(n.target)]
    assert [node.args[3].op for node in lookups] == ["placeholder"] * 2


def sorts_in_backward(value, **options):
    spy = mock.patch.object(operators, "transpose_lookup", wraps=operators.transpose_lookup)
    with spy as transpose:
        value.backward(**options)
    return transpose.call_count


@pytest.mark.parametrize("kind", ["dense", "sparse", "fused"])
@pytest.mark.parametrize("of_collection", [False, True])
def test_backward_uses_the_transpose_of_forward(pytorch, of_collection, kind):
    def gradients(wrap):
        if of_collection:
            model = collection(pytorch.device, "mean", sparse=kind == "sparse")
            tables, out = list(model.parameters()), lambda: run(keyed_bags(pytorch.device)).values()
        else:
            model = twins(pytorch.device, sparse=kind == "sparse")[1]
            tables, out = [model.bags.weight], lambda: run(*batch(pytorch.device))
        run, _optimizer = wrap(model), optim.SGD(tables) if kind == "fused" else None
        assert sorts_in_backward(out().square().sum()) == 0
        return [table.grad.to_dense() for table in tables]

    assert_close(gradients(compiled), gradients(lambda model: model), rtol=0, atol=0)


@pytest.mark.parametrize("mode, sorts", [("default", 0), ("reduce-overhead", 4)])
def test_inductor_hands_transposes_over_except_between_cuda_graphs(mode, sorts):
    theirs = Lookups()
    ours, indices = convert(copy.deepcopy(theirs)), batch("cpu")[0]
    for run in (theirs, compiled(ours, "inductor", mode=mode)):
        count = sorts_in_backward(sum(out.square().sum() for out in run(indices)))
    assert count == sorts
    assert_same_gradients(ours, theirs)


def test_backward_sorts_for_itself_without_the_ticket_of_forward(pytorch):
    (theirs, ours), inputs = twins(pytorch.device), batch(pytorch.device)
    loss(theirs, inputs).backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        value = loss(compiled(ours), inputs)
    assert sorts_in_backward(value) == 3
    assert_same_gradients(ours, theirs)

    value = loss(compiled(ours, "eager"), inputs)
    for sorts in (0, 3):
        ours.zero_grad()
        assert sorts_in_backward(value, retain_graph=True) == sorts
        assert_same_gradients(ours, theirs)


def test_several_forward_passes_before_their_backward(pytorch):
    theirs, ours = twins(pytorch.device)
    for run in (theirs, compiled(ours)):
        values = [loss(run, batch(pytorch.device, seed)) for seed in range(3)]
        assert [sorts_in_backward(values[i]) for i in (1, 0, 2)] == [0, 0, 0]
    assert_same_gradients(ours, theirs)


def test_a_checkpoint_inside_a_compiled_function(pytorch):
    theirs, ours = twins(pytorch.device)
    run = compiled(lambda *inputs: checkpoint(ours, *inputs, use_reentrant=False))
    assert_same_step(ours, theirs, batch(pytorch.device), run)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_transpose_goes_with_its_backward_or_its_graph(runs_backward):
    class Watched(list):
        pass

    made, real = [], operators._new_ticket

    def new_ticket(transposed=None):
        if transposed is not None:
            made.append(weakref.ref(marker := Watched()))
            transposed = transposed._replace(is_weighted=marker)
        return real(transposed)

    run, inputs = compiled(twins("cpu")[1]), batch("cpu")
    run(*inputs)
    gc.disable()
    try:
        with mock.patch.object(operators, "_new_ticket", new_ticket):
            value = loss(run, inputs)
        assert [marker() is None for marker in made] == [False] * 3
        if runs_backward:
            value.backward()
        else:
            del value
        assert [marker() for marker in made] == [None] * 3
    finally:
        gc.enable()


def test_a_forward_that_was_traced_below_autograd_still_has_gradients(pytorch):
    theirs, ours = twins(pytorch.device)
    inputs = batch(pytorch.device)
    assert_same_step(ours, theirs, inputs, make_fx(ours)(*inputs))


def through_a_file(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export(pytorch, strict):
    theirs, ours = twins(pytorch.device)
    optimizer = optim.SGD(ours.tables())
    size, nnz = torch.export.Dim("size"), torch.export.Dim("nnz")
    program = torch.export.export(
        ours, batch(pytorch.device), dynamic_shapes=[{0: size}, {0: nnz}, {0: size}], strict=strict
    )
    assert "cuembed.lookup" in str(program.graph)
    loaded, inputs = through_a_file(program), batch(pytorch.device, 1, size=9, nnz=41)
    found, expected = loss(loaded, inputs), loss(theirs, inputs)
    assert_close(found, expected)
    assert sorts_in_backward(found + expected) == 0
    assert_close(loaded.bags.weight.grad, theirs.bags.weight.grad)
    assert ours.bags.weight.grad is None and optimizer.state[ours.bags.weight]["step"] == 0


def test_a_decomposed_program_names_only_the_plain_lookup(pytorch):
    program = torch.export.export(twins(pytorch.device)[1], batch(pytorch.device))
    targets = {str(node.target) for node in program.run_decompositions().graph.nodes}
    assert {name for name in targets if "cuembed" in name} == {"cuembed.lookup.default"}


def test_export_of_a_collection(pytorch):
    ours, features = collection(pytorch.device), keyed_bags(pytorch.device, seed=1)
    program = torch.export.export(ours, (keyed_bags(pytorch.device),))
    program.example_inputs = None
    assert_close(through_a_file(program)(features).to_dict(), ours(features).to_dict())


class Served(nn.Module):
    """A lookup and a dense layer, for a batch with the keys a and b."""

    def __init__(self, kind):
        super().__init__()
        tables = {"a": (ROWS, 8), "b": (ROWS, 8)}
        self.lookup = {
            "pooled": lambda: EmbeddingBagCollection(tables, mode="sum", features={"b": "a"}),
            "quantized": lambda: EmbeddingBagCollection(tables, mode="sum"),
            "unpooled": lambda: EmbeddingCollection(tables),
            "two widths": lambda: EmbeddingCollection(tables | {"a": (ROWS, 4)}),
            "single": lambda: EmbeddingBag(ROWS, 8, include_last_offset=True),
        }[kind]()
        self.dense = nn.Linear(8, 3)
        if kind == "quantized":
            quantize_tables(self, "int8")

    def forward(self, indices, offsets):
        if isinstance(self.lookup, EmbeddingBag):
            return self.dense(self.lookup(indices, offsets[::2]))
        out = self.lookup(KeyedBags(["a", "b"], indices, offsets))["b"]
        return self.dense(out if isinstance(out, torch.Tensor) else out.to_padded_dense(2))


@pytest.mark.parametrize("kind", ["pooled", "quantized", "unpooled", "two widths", "single"])
def test_an_exported_program_serves_a_batch_of_one_or_none(pytorch, kind):
    def request(size, hotness):
        offsets = torch.arange(2 * size + 1, device=pytorch.device) * hotness
        return torch.arange(2 * size * hotness, device=pytorch.device) % ROWS, offsets

    model, shapes = Served(kind).to(pytorch.device).eval(), [{0: torch.export.Dim.DYNAMIC}] * 2
    # This is the recipe in docs/guides/serving.md.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = torch.export.export(model, request(3, 2), dynamic_shapes=shapes)
    served = through_a_file(program)
    for inputs in request(4, 3), request(1, 1), request(1, 0), request(0, 0):
        assert_close(served(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "mode, sparse, features",
    [
        ("concat", False, None),
        ("mean", False, None),
        ("sum", True, None),
        ("max", False, None),
        ("sum mean", False, [1, 0]),
    ],
)
def test_opcheck(pytorch, mode, sparse, features):
    like = {"device": pytorch.device, "requires_grad": True}
    tables = [torch.randn(ROWS, 3 + i, **like) for i in sorted(features or [0])]
    indices, offsets = bags(pytorch.device)
    weights = None if mode in ("concat", "max") else torch.rand(len(indices), **like)
    cuts = None if mode == "concat" else offsets
    lookup = indices, cuts, weights, mode, None if features else 2, False, sparse, features, False
    operator = OPS.set_lookup if features else OPS.lookup
    torch.library.opcheck(operator, (tables, None, None, *lookup))
    torch.library.opcheck(OPS.lookup_and_transpose, (tables, None, None, *lookup))

    grad_output = torch.randn_like(operator(tables, None, None, *lookup))
    tables = [table.detach() for table in tables]
    lookup = *lookup[:2], None if weights is None else weights.detach(), *lookup[3:]
    backward = grad_output, tables, [ROWS] * len(tables), *lookup
    if sparse:
        torch.library.opcheck(OPS.sparse_grad, backward)
        torch.library.opcheck(OPS.weights_grad, (grad_output, tables, *lookup))
        torch.library.opcheck(OPS.renorm_, (tables[0], indices, 1.0, 2.0))
    else:
        dense = OPS.set_dense_grad if features else OPS.dense_grad
        torch.library.opcheck(dense, ([True] * len(tables), *backward))


@pytest.mark.parametrize("asks", [False, True])
def test_the_hook_of_a_fused_table_is_refused_and_not_skipped(pytorch, asks):
    ours = twins(pytorch.device)[1]
    optimizer = optim.SGD(ours.tables(), 0.1)
    ours.bags.weight.register_hook(lambda grad: None if grad is None else 2 * grad)
    value = loss(compiled(ours), batch(pytorch.device))
    with pytest.raises(RuntimeError, match="to give to its hooks"):
        torch.autograd.grad(value, ours.tables()) if asks else value.backward()
    del optimizer


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_collection", [False, True])
def test_a_table_that_is_frozen_before_backward_is_not_trained(pytorch, is_collection, is_compiled):
    theirs = Separate(ours := collection(pytorch.device))
    ours = ours if is_collection else convert(copy.deepcopy(theirs))
    run = torch.compile(ours, fullgraph=is_collection, backend="aot_eager") if is_compiled else ours
    optimizers = optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    for model, optimizer in zip((run, theirs), optimizers, strict=True):
        tables = list(model.parameters())
        for frozen in ([], [], tables[:1], [], tables, []):
            optimizer.zero_grad()
            out = model(keyed_bags(pytorch.device))
            value = (out if isinstance(out, torch.Tensor) else out.values()).sin().sum()
            for table in frozen:
                table.requires_grad_(False)
            value.backward()
            assert all(table.grad is None for table in frozen)
            optimizer.step()
            model.requires_grad_(True)
    assert_same_parameters(ours, theirs)
