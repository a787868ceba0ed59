"""`EmbeddingCollection` against one `nn.Embedding` for each table."""

import copy
import pickle

import pytest
import torch
from support.pytorch.torch_models import ROWS, keyed_bags, unit_normal
from torch import nn
from torch.testing import assert_close

import cuembed
from cuembed.torch import EmbeddingCollection, KeyedBags, jagged_to_dense, optim
from cuembed.torch._autograd import ownership

# The widths of the tables, and the features.
MODELS = {
    "one width": ((8, 8, 8), [("seen", "films"), ("user", "users"), ("shown", "films")]),
    "mixed": (
        (4, 8, 4),
        [
            ("seen", "films"),
            ("user", "users"),
            ("tag", "tags"),
            ("shown", "films"),
            ("seen", "tags"),
        ],
    ),
}
KEYS = ["seen", "user", "shown", "tag"]


class Twin(nn.Module):
    def __init__(self, ours, pairs, sparse=False):
        super().__init__()
        self.pairs, self.embeddings = pairs, nn.ModuleDict()
        for name, own in ours.embeddings.items():
            rows = own.weight.detach().clone()
            self.embeddings[name] = nn.Embedding.from_pretrained(
                rows, False, own.padding_idx, sparse=sparse
            )

    def forward(self, bags):
        indices = dict(zip(bags.keys(), bags.values().split(bags.length_per_key()), strict=True))
        return [self.embeddings[table](indices[key]) for key, table in self.pairs]


def twins(device, model="mixed", **options):
    torch.manual_seed(0)
    widths, pairs = MODELS[model]
    tables = {
        "users": unit_normal(ROWS, widths[0]),
        "films": unit_normal(ROWS, widths[1], padding_idx=2),
        "tags": unit_normal(ROWS, widths[2]),
    }
    ours = EmbeddingCollection(tables, features=pairs, device=device, **options)
    with torch.no_grad():
        ours.embeddings["films"].weight[2] = 0.5
    return ours, Twin(ours, pairs, options.get("sparse", False))


def rows_of(results):
    return [own.values() for own in results.values()]


def loss(rows):
    return sum((number + 1) * own.sin().sum() for number, own in enumerate(rows))


def train(ours, theirs, batches, kind=optim.SGD, run=None, between=lambda module: None):
    optimizers = kind(ours.parameters(), 0.05), torch.optim.SGD(theirs.parameters(), 0.05)
    for micro_batches in batches:
        for bags in micro_batches if isinstance(micro_batches, list) else [micro_batches]:
            found, expected = rows_of((ours if run is None else run)(bags)), theirs(bags)
            assert_close(found, expected, rtol=1e-4, atol=1e-5)
            loss(found).backward()
            loss(expected).backward()
        for module, optimizer in zip((ours, theirs), optimizers, strict=True):
            between(module)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def batches(device, keys=KEYS):
    return [keyed_bags(device, seed, keys, nnz=50 + 7 * seed) for seed in range(3)]


@pytest.fixture
def keeps_gradients(monkeypatch):
    """Treats small gradients as it does large ones, which it does not copy."""
    monkeypatch.setattr(ownership, "_LEAST_KEPT_BYTES", 0)


@pytest.mark.parametrize("way", ["dense", "sparse", "fused", "fused in place", "one by one"])
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("one width", KEYS[:3]),
        ("one width", KEYS[2::-1]),
        ("one width", KEYS),
        ("mixed", ["other", *KEYS[::-1]]),
    ],
)
def test_training(pytorch, request, model, keys, way):
    ours, theirs = twins(pytorch.device, model, sparse=way == "sparse")
    if way == "fused in place":
        request.getfixturevalue("keeps_gradients")
    if way == "one by one":
        ours.embeddings["users"].register_forward_hook(lambda *_: None)
    kind = optim.SGD if "fused" in way else torch.optim.SGD
    train(ours, theirs, batches(pytorch.device, keys), kind)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize(("model", "keys"), [("one width", KEYS[2::-1]), ("mixed", KEYS)])
def test_compiled_training(pytorch, model, keys, kind, fullgraph):
    ours, theirs = twins(pytorch.device, model)
    torch.compiler.reset()
    run = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    train(ours, theirs, batches(pytorch.device, keys), kind, run)


def test_an_exported_program_takes_other_lengths(pytorch):
    ours, theirs = twins(pytorch.device)
    first, second = (keyed_bags(pytorch.device, seed, KEYS) for seed in range(2))
    results = torch.export.export(ours, (first,)).module()(second)
    assert_close(rows_of(results), theirs(second))
    assert torch.equal(results["user"].lengths(), second.lengths()[5:10])


@pytest.mark.parametrize("clip", [cuembed.torch.clip_grad_norm_, nn.utils.clip_grad_norm_])
def test_accumulation_and_clipping(pytorch, keeps_gradients, clip):
    ours, theirs = twins(pytorch.device)
    each, norms = batches(pytorch.device), []
    train(ours, theirs, [each, *each], between=lambda m: norms.append(clip(m.parameters(), 2.0)))
    assert_close(norms[::2], norms[1::2])


def test_many_micro_batches_are_summed_into_rows(pytorch):
    ours, theirs = (module.double() for module in twins(pytorch.device, "one width"))
    each = [keyed_bags(pytorch.device, seed, KEYS[2::-1], nnz=5000) for seed in range(5)]
    held = []

    def note(module):
        if module is ours:
            held.extend(ours.embeddings["users"].weight.grad._shared.lookups)

    train(ours, theirs, [each], between=note)
    assert [len(own.grad_output) for own in held] == [3 * ROWS, 5000]


def test_grad_scaler(pytorch, keeps_gradients):
    ours, theirs = twins(pytorch.device)
    optimizers = optim.SGD(ours.parameters(), 0.05), torch.optim.SGD(theirs.parameters(), 0.05)
    for run, optimizer in zip((lambda b: rows_of(ours(b)), theirs), optimizers, strict=True):
        scaler = torch.amp.GradScaler(torch.device(pytorch.device).type)
        for bags, factor in zip(batches(pytorch.device), (1, torch.inf, 1), strict=True):
            optimizer.zero_grad()
            first, *others = run(bags)
            scaler.scale(loss([*others, first * factor])).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32768
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("layout", ["apart", "reversed", "odd", "held"])
def test_gradients_are_read_where_they_lie(pytorch, keeps_gradients, monkeypatch, layout):
    """The step gives the same bits wherever they lie, and whatever their holder then does."""
    results, step = [], cuembed._core.scattered_step
    monkeypatch.setattr(
        cuembed._core, "scattered_step", lambda *a: results.append(step(*a)) or results[-1]
    )
    bags = keyed_bags(pytorch.device, 1, KEYS[:3], nnz=600)
    whole = torch.randn(600, 8, device=pytorch.device)
    starts = {"reversed": [10_000, 5_004, 0], "odd": [1, 5_002, 10_000]}.get(
        layout, [4, 5_000, 12_000]
    )
    held = []

    class Scatter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *rows):
            return rows[0].new_zeros(())

        @staticmethod
        def backward(ctx, _):
            memory = whole.new_zeros(20_000)
            held.extend([memory] if layout == "held" else [])
            each = zip(starts, whole.split(bags.length_per_key()), strict=True)
            return tuple(memory[at : at + g.numel()].view_as(g).copy_(g) for at, g in each)

    ours, joined = twins(pytorch.device, "one width")[0], twins(pytorch.device, "one width")[0]
    optimizers = [optim.RowwiseAdagrad(own.parameters(), 0.1) for own in (ours, joined)]
    Scatter.apply(*rows_of(ours(bags))).backward()
    torch.autograd.backward(rows_of(joined(bags)), whole.split(bags.length_per_key()))
    for memory in held:
        memory.zero_()
    for optimizer in optimizers:
        optimizer.step()
    assert results == {"held": [], "odd": [False]}.get(layout, [True])
    assert_close(ours.state_dict(), joined.state_dict(), rtol=0, atol=0)
    assert not torch.equal(
        ours.embeddings["users"].weight,
        twins(pytorch.device, "one width")[0].embeddings["users"].weight,
    )


@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_results_may_be_changed_in_place_or_left_unused(pytorch, kind):
    ours, theirs = twins(pytorch.device, "one width")
    bags = keyed_bags(pytorch.device, keys=KEYS[:3])
    optimizers = kind(ours.parameters(), 1), torch.optim.SGD(theirs.parameters(), 1)
    for rows, optimizer in zip((rows_of(ours(bags)), theirs(bags)), optimizers, strict=True):
        squares = rows[0].square()
        rows[2] *= 3
        (squares.sum() + rows[2].sum()).backward()
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_an_unused_result_has_a_gradient_only_beside_a_used_one_of_its_width():
    ours = EmbeddingCollection({"used": (3, 2), "alike": (3, 2), "wider": (3, 4)})
    ours(KeyedBags.from_dict({key: [1] for key in ours.embeddings}))[
        "used"
    ].values().sum().backward()
    assert not ours.embeddings["alike"].weight.grad.any()
    assert ours.embeddings["wider"].weight.grad is None


def test_each_result_has_its_tables_type_and_its_own_bags(pytorch):
    ours = twins(pytorch.device, need_indices=True)[0]
    ours.embeddings["users"].half()
    values = torch.tensor([3, 4, 5, 6, 7, 8], device=pytorch.device)
    lengths = torch.tensor([[2, 0], [1, 1], [0, 0], [0, 2]], device=pytorch.device)
    results = ours(KeyedBags(KEYS, values, lengths=lengths))
    assert list(results) == ["seen@films", "user", "tag", "shown", "seen@tags"]
    assert [own.dtype for own in rows_of(results)[:3]] == [torch.float32, torch.half, torch.float32]
    tag, table = results["tag"], ours.embeddings["tags"].weight
    assert (tag.lengths().tolist(), tag.offsets().tolist()) == ([0, 2], [0, 0, 2])
    assert tag.to_padded_dense_weights(3, -1).tolist() == [[-1, -1, -1], [7, 8, -1]]
    assert_close(tag.to_dense(), [table[:0], table[7:9]])
    assert_close(tag.to_padded_dense(), torch.stack([0 * table[7:9], table[7:9]]))
    assert tag.to("cpu").weights().tolist() == [7, 8]
    assert results["shown"].values().shape == (0, 8)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("model", MODELS)
def test_a_batch_without_indices(pytorch, keeps_gradients, model, size):
    keys = KEYS if model == "mixed" else KEYS[:3]
    train(*twins(pytorch.device, model), [keyed_bags(pytorch.device, 0, keys, size, nnz=0)])


def test_cached_tables(pytorch, keeps_gradients):
    plain, theirs = twins(pytorch.device)
    tables = {name: own.weight.detach() for name, own in plain.embeddings.items()}
    tables["films"] = cuembed.CachedTable(tables["films"].cpu(), 8, device=pytorch.device)
    ours = EmbeddingCollection(tables, features=theirs.pairs)
    ours.embeddings["films"].padding_idx = 2
    optimizers = optim.SGD(ours.parameters(), 0.05), torch.optim.SGD(theirs.parameters(), 0.05)
    for bags in batches(pytorch.device):
        for rows, optimizer in zip((rows_of(ours(bags)), theirs(bags)), optimizers, strict=True):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
    for key, table in ours.state_dict().items():
        assert_close(table.cpu(), theirs.state_dict()[key].cpu())


def test_copies_resume_with_their_optimizer(pytorch):
    ours = twins(pytorch.device)[0]
    pair = ours, optim.Adam(ours.parameters(), 0.1)

    def step(module, optimizer, bags):
        optimizer.zero_grad()
        loss(rows_of(module(bags))).backward()
        optimizer.step()
        return module.state_dict()

    first, second, _ = batches(pytorch.device)
    step(*pair, first)
    pair[1].zero_grad()
    others = copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))
    expected = step(*pair, second)
    for other in others:
        assert_close(step(*other, second), expected, rtol=0, atol=0)


def test_autograd_grad_and_checkpointing(pytorch):
    ours, theirs = twins(pytorch.device)
    _optimizer, bags = optim.SGD(ours.parameters(), 1), batches(pytorch.device)[0]
    expected = torch.autograd.grad(loss(theirs(bags)), list(theirs.parameters()))
    assert_close(torch.autograd.grad(loss(rows_of(ours(bags))), list(ours.parameters())), expected)
    total = torch.utils.checkpoint.checkpoint(
        lambda: loss(rows_of(ours(bags))), use_reentrant=False
    )
    total.backward()
    assert_close([table.grad.to_dense() for table in ours.parameters()], list(expected))


def test_bad_batches(pytorch):
    ours, bags = twins(pytorch.device)[0], keyed_bags(pytorch.device, keys=KEYS)
    with pytest.raises(ValueError, match="no feature 'tag'"):
        ours(keyed_bags(pytorch.device, keys=KEYS[:3]))
    with pytest.raises(ValueError, match="from 0 to the 49 indices"):
        ours(KeyedBags(KEYS, bags.values()[1:], bags.offsets()))
    bags.values()[-1] = ROWS
    with torch.no_grad(), pytest.raises(IndexError, match=f"index {ROWS} "):
        ours(bags)
        cuembed.synchronize()


@pytest.mark.parametrize(("model", "keys"), [("one width", KEYS[:3]), ("mixed", KEYS)])
def test_a_step_does_not_wait_and_can_be_captured(torch_gpu, model, keys):
    ours, theirs = twins("cuda", model)
    bags = keyed_bags("cpu", keys=keys).to("cuda")
    optimizers = optim.SGD(ours.parameters(), 0.05), torch.optim.SGD(theirs.parameters(), 0.05)

    def step(run, optimizer):
        optimizer.zero_grad()
        loss(run(bags)).backward()
        optimizer.step()

    def padded(bags):
        return [jagged_to_dense(own.values(), own.offsets(), 50) for own in ours(bags).values()]

    step(padded, optimizers[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(padded, optimizers[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(padded, optimizers[0])
    for _ in range(2):
        step(theirs, optimizers[1])
    bags.values().add_(1).remainder_(ROWS)
    graph.replay()
    step(theirs, optimizers[1])
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_results_work_as_torchrecs_do():
    torchrec = pytest.importorskip("torchrec")
    ours, bags = twins("cpu", "one width", need_indices=True)[0], keyed_bags("cpu", keys=KEYS)
    results = ours(torchrec.KeyedJaggedTensor(KEYS, bags.values(), lengths=bags.lengths()))
    assert_close(rows_of(results), rows_of(ours(bags)))
    theirs = {
        name: torchrec.JaggedTensor(own.values(), own.weights(), own.lengths())
        for name, own in results.items()
    }
    public = [name for name in vars(torchrec.JaggedTensor) if not name.startswith("_")]
    makers = ["empty", "empty_like", "from_dense", "from_dense_lengths", "copy_"]
    assert [
        name for name in public if not hasattr(results["seen"], name) and name not in makers
    ] == []
    for method in ("offsets", "to_dense", "to_dense_weights", "to_padded_dense"):
        assert_close(*(getattr(each["shown"], method)() for each in (results, theirs)))
    joined = [torchrec.KeyedJaggedTensor.from_jt_dict(each) for each in (results, theirs)]
    assert_close(*([own.values(), own.lengths(), own.weights()] for own in joined))
