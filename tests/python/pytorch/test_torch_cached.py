"""Cached tables in the PyTorch modules."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, skewed_rows
from support.tables.caches import assert_same, cache_on, twins

import cuembed

torch = pytest.importorskip("torch")

import cuembed.torch as ct  # noqa: E402


def bags_of(target, rng, dtype="float32"):
    tables = twins(target, rng, (300, 8), 64, dtype)
    return [ct.EmbeddingBag.from_pretrained(t, freeze=False, mode="sum") for t in tables]


def train(target, rng, modules, optimizers, uses=1, clip=False):
    for _ in range(4):
        batches = [target.put(skewed_rows(rng, 300, 120).reshape(-1, 4)) for _ in range(uses)]
        results = []
        for module, optimizer in zip(modules, optimizers, strict=True):
            weights = torch.ones(30, 4, device=target.device, requires_grad=True)
            optimizer.zero_grad()
            out = sum(module(batch, per_sample_weights=weights) for batch in batches)
            out.sin().sum().backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
            optimizer.step()
            results.append(torch.cat([out.reshape(-1), weights.grad.reshape(-1)]))
        assert_same(results[1], results[0])
    assert_same(*(module.state_dict()["weight"] for module in modules))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("uses", "clip"), [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("kind", ["SGD", "RowwiseAdagrad", "Adam"])
def test_a_module_trains_as_on_the_plain_table(pytorch, kind, uses, clip, dtype):
    rng = seeded(kind)
    modules = [bag.to(pytorch.device) for bag in bags_of(pytorch, rng, dtype)]
    optimizers = [getattr(ct.optim, kind)(module.parameters(), lr=0.1) for module in modules]
    train(pytorch, rng, modules, optimizers, uses, clip)


def test_checkpoints_cross_between_cached_and_plain_modules(pytorch):
    rng = seeded("checkpoint")
    modules = bags_of(pytorch, rng)
    optimizers = [ct.optim.Adam(module.parameters(), lr=0.1) for module in modules]
    train(pytorch, rng, modules, optimizers)
    files = [io.BytesIO(), io.BytesIO()]
    for file, module, optimizer in zip(files, modules, optimizers, strict=True):
        torch.save((module.state_dict(), optimizer.state_dict()), file)
        file.seek(0)
    train(pytorch, rng, modules, optimizers)
    for file, module, optimizer in zip(files[::-1], modules, optimizers, strict=True):
        of_module, of_optimizer = torch.load(file)
        module.load_state_dict(of_module)
        optimizer.load_state_dict(of_optimizer)
    train(pytorch, rng, modules, optimizers)


@pytest.mark.parametrize("cached_first", [False, True])
def test_a_collection_of_cached_and_plain_tables(pytorch, cached_first):
    rng = seeded("collection")
    large, small = twins(pytorch, rng, (300, 8), 64), rng.standard_normal((9, 4))
    order = 1 if cached_first else -1
    models = [
        ct.EmbeddingBagCollection(
            dict([("large", table), ("small", pytorch.put(small, "float32"))][::order]), mode="mean"
        ).to(pytorch.device)
        for table in large
    ]
    optimizers = [ct.optim.Adagrad(model.parameters(), lr=0.1) for model in models]
    for _ in range(4):
        values = pytorch.put(np.r_[skewed_rows(rng, 300, 90), rng.integers(0, 9, 90)])
        batch = ct.KeyedBags(["large", "small"], values, pytorch.put(np.arange(61) * 3))
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(batch).values().sin().sum().backward()
            optimizer.step()
    for key, expected in models[0].state_dict().items():
        assert_same(models[1].state_dict()[key], expected)


def test_the_functions_take_a_cached_table(pytorch):
    cached = cache_on(pytorch, torch.from_numpy(counting_table()), 2)
    rows = pytorch.put([[1, 4]])
    assert ct.embedding(rows, cached)[0, :, 0].tolist() == [2, 5]
    assert ct.embedding_bag(rows, cached, mode="sum").tolist() == [[7] * 4]


def test_pytorchs_own_operations_see_the_table_and_are_seen(pytorch):
    module = ct.Embedding.from_pretrained(cache_on(pytorch, counting_table(), 2), freeze=False)
    optimizer = ct.optim.SGD(module.parameters(), lr=1)
    rows = pytorch.put([3, 4])
    module(rows).sum().backward()
    optimizer.step()
    assert module.weight.detach().cpu()[:, 0].sum().item() == 19
    with torch.no_grad():
        module.weight[3] = 7
    assert module(rows)[:, 0].tolist() == [7, 4]
    torch.nn.init.constant_(module.weight, 9)
    assert module(rows)[:, 0].tolist() == [9, 9]


def test_what_would_copy_or_miss_the_table_is_refused(pytorch):
    cached = cache_on(pytorch, counting_table(), 2)
    module = ct.Embedding.from_pretrained(cached)
    for action in (module.half, lambda: copy.deepcopy(module), lambda: module.to("meta")):
        with pytest.raises(TypeError, match="would copy"):
            action()
    with pytest.raises(NotImplementedError, match="max_norm"):
        ct.embedding(pytorch.put([1]), cached, max_norm=1)
    assert module(pytorch.put([1])).tolist() == [[2] * 4]


def test_an_exported_program_does_not_pass_the_cache_by():
    module = ct.Embedding.from_pretrained(cuembed.CachedTable(counting_table(), 2, "cpu"))
    rows = torch.tensor([1, 4])
    with pytest.raises(TypeError, match="exported program"):
        torch.export.export(module, (rows,))


def test_pytorchs_optimizers_are_refused_on_a_gpu(torch_gpu):
    module = ct.Embedding.from_pretrained(cache_on(torch_gpu, counting_table(), 2), freeze=False)
    module(torch_gpu.put([1])).sum().backward()
    with pytest.raises(TypeError, match=r"cuembed\.torch\.optim"):
        torch.optim.SGD(module.parameters(), lr=1).step()


class BetweenLayers(torch.nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag = bag

    def forward(self, batch, per_sample_weights):
        return self.bag(batch, per_sample_weights=per_sample_weights.cos()).tanh()


def test_a_compiled_model_leaves_the_lookup_out_of_its_graph(pytorch):
    rng = seeded("compile")
    modules = bags_of(pytorch, rng)
    optimizers = [ct.optim.SGD(module.parameters(), lr=0.1) for module in modules]
    recorded = [], []

    def compiled(module, graphs):
        def backend(graph, _):
            calls = [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]
            if own := [name for name in calls if name in ("cos", "tanh") or "cuembed" in name]:
                graphs.append(own)
            return graph

        model = torch.compile(BetweenLayers(module), backend=backend)
        model.state_dict = module.state_dict
        return model

    torch.compiler.reset()
    train(pytorch, rng, list(map(compiled, modules, recorded)), optimizers)
    of_plain, of_cached = recorded
    assert of_plain == [["cos", "cuembed.lookup.default", "tanh"]]
    assert of_cached == [["cos"], ["tanh"]]


def test_a_table_that_was_given_other_memory_is_an_error():
    table = torch.from_numpy(counting_table()).clone()
    cached = cuembed.CachedTable(table, 2, "cpu")
    table.data = torch.zeros(6, 4)
    with pytest.raises(ValueError, match="no longer has the memory"):
        cuembed.forward(cached, [1], mode="concat")


@pytest.mark.parametrize("keep", [lambda weight: weight.data, torch.Tensor.detach])
def test_swapping_in_other_rows_does_not_lose_the_trained_ones(pytorch, keep):
    module = ct.Embedding.from_pretrained(cache_on(pytorch, counting_table(), 2), freeze=False)
    weight, rows, optimizer = module.weight, pytorch.put([3]), ct.optim.SGD(module.parameters(), 1)
    module(rows).sum().backward()
    optimizer.step()
    trained = keep(weight)
    with pytest.raises(RuntimeError, match=r"keep a clone\(\)"):
        weight.data = torch.zeros(weight.shape)
    trained = trained.clone()
    weight.data = torch.zeros(weight.shape)
    assert not module(rows).any()
    weight.data = trained
    assert module(rows).tolist() == [[3] * 4]


def test_a_state_dict_is_sent_to_another_process(pytorch):
    module = ct.Embedding.from_pretrained(cache_on(pytorch, torch.ones(6, 4), 2))
    sent = ForkingPickler.loads(ForkingPickler.dumps(module.state_dict()))
    assert_same(module(pytorch.put([3])).cpu(), sent["weight"][[3]])
