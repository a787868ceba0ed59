"""Converted models and our results, against the real TorchRec. Its CPU build is the reference."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
torchrec = pytest.importorskip("torchrec")

from support.pytorch.torch_models import collection, keyed_bags  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor  # noqa: E402
from torchrec.models.dlrm import DLRM  # noqa: E402
from torchrec.modules.regroup import KTRegroupAsDict  # noqa: E402
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward  # noqa: E402
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer  # noqa: E402
from torchrec.optim.keyed import KeyedOptimizerWrapper  # noqa: E402
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad  # noqa: E402

import cuembed  # noqa: E402
from cuembed.torch import EmbeddingBag, KeyedBags, convert, optim, revert  # noqa: E402

# "f" is looked up in two tables, which are not neighbours, and "c" is named for its table.
FEATURES = {"a": ["f", "g"], "c": [], "b": ["h", "f"]}
KEYS, ROWS, SIZE = ["h", "unused", "c", "g", "f"], 20, 6


def pooled(is_weighted=False, kind=torchrec.EmbeddingBagCollection, **options):
    modes = ["SUM", "SUM" if is_weighted else "MEAN", "SUM"]
    tables = [
        torchrec.EmbeddingBagConfig(
            ROWS, width, name, feature_names=keys, pooling=torchrec.PoolingType[mode], **options
        )
        for (name, keys), width, mode in zip(FEATURES.items(), [4, 8, 12], modes, strict=True)
    ]
    return kind(tables, is_weighted)


def unpooled(need_indices=False, **options):
    tables = [
        torchrec.EmbeddingConfig(ROWS, 4, name, feature_names=keys, **options)
        for name, keys in FEATURES.items()
    ]
    return torchrec.EmbeddingCollection(tables, need_indices=need_indices)


def jagged(seed=0, keys=KEYS):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(keys) * SIZE,), generator=generator, dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    return KeyedJaggedTensor(keys, values, torch.rand(len(values), generator=generator), lengths)


def contents(result):
    if type(result) is KeyedTensor:
        return result.keys(), [result.values(), result.length_per_key()]
    assert {type(own) for own in result.values()} == {JaggedTensor}
    return list(result), [
        (own.values(), own.lengths(), own.offsets(), own.weights_or_none(), own.to_padded_dense(3))
        for own in result.values()
    ]


def loss_of(result):
    parts = [result] if isinstance(result, KeyedTensor) else result.values()
    return sum((number + 1) * own.values().sin().sum() for number, own in enumerate(parts))


def assert_same(ours, theirs, features, run=None):
    found, expected = (ours if run is None else run)(features), theirs(features)
    assert contents(found)[0] == contents(expected)[0]
    assert_close(contents(found)[1], contents(expected)[1])
    grads = [
        torch.autograd.grad(loss_of(result), list(module.parameters()))
        for result, module in [(found, ours), (expected, theirs)]
    ]
    assert_close(*grads)


COLLECTIONS = {
    "unweighted": pooled,
    "weighted": lambda: pooled(is_weighted=True),
    "unpooled": unpooled,
    "with indices": lambda: unpooled(need_indices=True),
}
each_collection = pytest.mark.parametrize("make", COLLECTIONS.values(), ids=COLLECTIONS)


@each_collection
def test_a_converted_collection_is_still_torchrecs(make, caplog, monkeypatch):
    theirs = make()
    ours = copy.deepcopy(theirs)
    before, random_state = list(ours.parameters()), torch.get_rng_state()
    assert convert(convert(ours)) is ours and isinstance(ours, type(theirs))
    assert torch.get_rng_state().equal(random_state) and not caplog.messages
    assert list(map(id, ours.parameters())) == list(map(id, before))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    # The tables are looked up together, not through their submodules.
    for table in list(ours.modules())[2:]:
        monkeypatch.setattr(type(table), "__call__", None)
    for own in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours):
        assert_same(own, theirs, jagged())
        assert_same(own.eval(), theirs, jagged(1, ["f", "g", "c", "h"]))
    assert list(map(type, revert(ours).modules())) == list(map(type, theirs.modules()))
    assert b"cuembed." not in pickle.dumps(ours)
    assert_same(ours, theirs, jagged())


@each_collection
def test_it_follows_a_loaded_state_dict_and_takes_our_batches(pytorch, make):
    theirs, ours, features = make(), convert(make()), jagged()
    ours(features)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=True)
    bags = KeyedBags(KEYS, features.values(), features.offsets(), features.weights())
    found, expected = ours.to(pytorch.device)(bags.to(pytorch.device)), theirs(features)
    assert_close(loss_of(found).cpu(), loss_of(expected))


@pytest.mark.parametrize("make", [pooled, unpooled])
def test_half_tables_give_float32(make):
    theirs = make(data_type=torchrec.DataType.FP16)
    found, expected = (own(jagged())["g"] for own in (convert(copy.deepcopy(theirs)), theirs))
    assert_close(*(own if make is pooled else own.values() for own in (found, expected)))


def test_a_weighted_collection_needs_weights():
    features = jagged()
    with pytest.raises(ValueError, match="weights"):
        convert(pooled(True))(KeyedJaggedTensor(KEYS, features.values(), None, features.lengths()))


def test_keys_with_batch_sizes_of_their_own():
    keys, sizes = ["f", "g", "c", "h"], [[2], [1], [3], [1]]
    inverse = torch.tensor([[0, 1, 1], [0, 0, 0], [2, 1, 0], [0, 0, 0]])
    features = KeyedJaggedTensor(
        *(keys, torch.arange(8), None, torch.tensor([1, 2, 1, 0, 1, 1, 2])),
        **{"stride_per_key_per_rank": sizes, "inverse_indices": (keys, inverse)},
    )
    theirs = pooled()
    assert_same(convert(copy.deepcopy(theirs)), theirs, features)


def test_it_runs_under_torch_func():
    theirs, features = pooled(), jagged()
    expected = torch.autograd.grad(loss_of(theirs(features)), list(theirs.parameters()))
    ours = convert(pooled())
    found = torch.func.grad(lambda own: loss_of(torch.func.functional_call(ours, own, (features,))))
    assert_close(list(found(theirs.state_dict()).values()), list(expected))


@pytest.mark.parametrize("make", [pooled, unpooled])
def test_it_is_exported_with_its_own_keys(make):
    class OneFeature(nn.Sequential):
        def forward(self, features):
            return self[0](features)["g"] if make is pooled else self[0](features)["g"].values()

    theirs, features = OneFeature(make()), jagged()
    bags = KeyedBags(KEYS, features.values(), features.offsets())
    program = torch.export.export(convert(copy.deepcopy(theirs)), (bags,))
    assert list(program.state_dict) == list(theirs.state_dict())
    assert_close(program.module()(bags), theirs(features))


class Doubled(torchrec.EmbeddingBagCollection):
    def forward(self, features):
        result = super().forward(features)
        return KeyedTensor(result.keys(), result.length_per_key(), 2 * result.values())


def test_a_subclass_keeps_its_forward():
    theirs = pooled(kind=Doubled)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(theirs))))
    assert_same(ours, theirs, jagged())
    assert type(ours) is not Doubled and type(revert(ours)) is Doubled


def test_a_collection_with_a_table_that_is_left_is_left(caplog):
    tables = pooled()
    tables.embedding_bags["c"].forward = tables.embedding_bags["c"].forward
    assert type(convert(tables)) is torchrec.EmbeddingBagCollection
    assert type(tables.embedding_bags["a"]) is EmbeddingBag
    assert "its table 'c' is left" in caplog.messages[-1]


@each_collection
def test_it_compiles(make):
    theirs = make()
    ours = convert(copy.deepcopy(theirs))
    compiled = torch.compile(ours, backend="aot_eager")
    for seed in range(2):
        assert_same(ours, theirs, jagged(seed), compiled)


def dlrm():
    features = {"a": ["f", "g"], "b": ["h"], "c": ["c"]}
    tables = [torchrec.EmbeddingBagConfig(ROWS, 8, n, feature_names=f) for n, f in features.items()]
    return DLRM(torchrec.EmbeddingBagCollection(tables), 3, [16, 8], [16, 1])


def train(model, optimizer, seeds, run=None):
    logits = []
    for seed in seeds:
        dense = torch.randn(SIZE, 3, generator=torch.Generator().manual_seed(seed))
        logits.append((model if run is None else run)(dense, jagged(seed)).flatten())
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits[-1], dense[:, 0].sigmoid()).backward()
        optimizer.step()
    return logits


def optimizer_of(model, rule):
    tables, others = optim.split_parameters(model)
    return optim.Combined(rule(tables, lr=0.1, eps=1e-8), torch.optim.SGD(others, lr=0.1))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_dlrm_gives_its_outputs_and_trains_to_its_weights(is_compiled):
    theirs = dlrm()
    ours, start = convert(copy.deepcopy(theirs)), copy.deepcopy(theirs.state_dict())
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else None
    expected = train(theirs, optimizer_of(theirs, RowWiseAdagrad), range(20))
    optimizer = optimizer_of(ours, optim.RowwiseAdagrad)
    assert_close(train(ours, optimizer, range(20), run), expected)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    assert not any(ours.state_dict()[key].equal(own) for key, own in start.items())
    assert all("queued" in repr(table.grad) for table in optim.split_parameters(ours)[0])


def test_training_goes_on_from_the_state_of_torchrecs_adagrad():
    theirs, ours = dlrm(), convert(dlrm())
    optimizers = optimizer_of(theirs, RowWiseAdagrad), optimizer_of(ours, optim.RowwiseAdagrad)
    train(theirs, optimizers[0], range(5))
    ours.load_state_dict(theirs.state_dict())
    optimizers[1].optimizers[0].load_state_dict(optimizers[0].optimizers[0].state_dict())
    for model, optimizer in zip((theirs, ours), optimizers, strict=True):
        train(model, optimizer, range(5, 10))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    decaying = RowWiseAdagrad(optim.split_parameters(theirs)[0], lr_decay=0.5)
    with pytest.raises(ValueError, match="lr_decay"):
        optimizers[1].optimizers[0].load_state_dict(decaying.state_dict())


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_training_goes_on_from_a_model_that_torchrec_has_sharded(one_rank, caplog):
    from torchrec.distributed.sharding_plan import (
        construct_module_sharding_plan,
        data_parallel,
        table_wise,
    )
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    theirs = nn.Sequential(pooled(is_weighted=True))
    apply_optimizer_in_backward(RowWiseAdagrad, theirs.parameters(), {"lr": 0.1, "eps": 1e-8})
    where = {"a": table_wise(rank=0), "b": table_wise(rank=0), "c": data_parallel()}
    parts = construct_module_sharding_plan(theirs[0], where, local_size=1, device_type="cpu")
    plan = torchrec.distributed.types.ShardingPlan({"0": parts})
    sharded = torchrec.distributed.DistributedModelParallel(
        theirs, device=torch.device("cpu"), plan=plan
    )
    loss_of(sharded(jagged()).wait()).backward()

    def weights():
        state = sharded.state_dict().items()
        return {key: own.local_tensor() for key, own in state if not key.endswith(".c.weight")}

    ours = convert(nn.Sequential(pooled(is_weighted=True)))
    ours.load_state_dict(weights(), strict=False)
    optimizer = optim.RowwiseAdagrad(list(ours.parameters())[::-1], lr=0.1)
    optimizer.load_state_dict(state := sharded.fused_optimizer.state_dict())
    assert "lacks the table 'c'" in caplog.messages[-1]
    with pytest.raises(ValueError, match="only RowwiseAdagrad"):
        optim.Adagrad(convert(pooled()).parameters()).load_state_dict(state)
    loss_of(sharded(jagged(1)).wait()).backward()
    loss_of(ours(jagged(1))).backward()
    optimizer.step()
    assert_close({key: ours.state_dict()[key] for key in weights()}, weights())
    convert(sharded)
    assert "TorchRec has sharded" in caplog.messages[-1]


@pytest.mark.parametrize(
    "groups",
    [
        [["tag", "user"], ["x", "bought", "seen"]],
        [["user", "seen", "x"], ["bought", "tag", "user"]],
    ],
)
def test_torchrec_regroups_our_results(groups):
    tables, bags, other = collection("cpu"), keyed_bags("cpu"), torch.randn(5, 2)

    def results():
        return [tables(bags), KeyedTensor(["x"], [2], other)]

    views = results()[0].to_dict() | {"x": other}
    expected = {"a": torch.cat([views[key] for key in groups[0]], 1)}
    expected["b"] = torch.cat([views[key] for key in groups[1]], 1)
    module = KTRegroupAsDict(groups, ["a", "b"])
    compiled = torch.compile(lambda: module(results()), backend="aot_eager", fullgraph=True)
    by_function = KeyedTensor.regroup_as_dict(results(), groups, ["a", "b"])
    for found in (module(results()), compiled(), by_function):
        assert_close(found, expected)
    grads = [
        torch.autograd.grad(own["a"].sum() + 2 * own["b"].sum(), list(tables.parameters()))
        for own in (compiled(), expected)
    ]
    assert_close(*grads)


def test_our_result_has_every_method_of_a_keyed_tensor():
    ours = collection("cpu")(keyed_bags("cpu"))
    theirs = KeyedTensor(ours.keys(), ours.length_per_key(), ours.values())
    public = {name for name in vars(KeyedTensor) if name[0] != "_"}
    assert public - set(dir(ours)) == {"from_tensor_list"}
    for name in ("key_dim", "device", "offset_per_key", "size_in_bytes", "_key_indices"):
        assert getattr(ours, name)() == getattr(theirs, name)()


def test_a_batch_is_made_of_jagged_tensors():
    features = jagged()
    ours = KeyedBags.from_dict(features.to_dict())
    for name in ("values", "lengths", "offsets", "weights_or_none", "length_per_key", "stride"):
        assert_close(getattr(ours, name)(), getattr(features, name)(), check_dtype=False)


def test_it_loads_the_file_of_a_table_set(tmp_path):
    tables = {name: torch.randn(ROWS, 4) for name in FEATURES}
    cuembed.save(tmp_path / "tables", cuembed.TableSet(tables, mode="sum"))
    cuembed.load(tmp_path / "tables", ours := convert(unpooled()))
    assert_close({name: own.weight for name, own in ours.embeddings.items()}, tables)


@pytest.mark.filterwarnings("ignore:This API is deprecated")
def test_a_fused_optimizer_can_be_applied_in_backward():
    ours = convert(copy.deepcopy(theirs := pooled()))
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        apply_optimizer_in_backward(kind, model.parameters(), {"lr": 0.1})
        for seed in range(2):
            model(jagged(seed)).values().sin().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_its_clipping_reaches_a_dynamic_table():
    table = cuembed.DynamicTable(1, init=cuembed.init.Constant(0))
    bag = EmbeddingBag.from_pretrained(table, freeze=False)
    keyed = KeyedOptimizerWrapper(dict(bag.named_parameters()), lambda own: optim.SGD(own, lr=1))
    optimizer = GradientClippingOptimizer(keyed, GradientClipping.NORM, max_gradient=1)
    (1000 * bag(torch.tensor([[7]]))).sum().backward()
    optimizer.step()
    assert table.rows([7]).item() == pytest.approx(-1)
