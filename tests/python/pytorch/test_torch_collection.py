"""`EmbeddingBagCollection` against one of PyTorch's modules for each table."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.pytorch.torch_models import (
    FEATURES,
    TABLES,
    Separate,
    assert_same_gradients,
    collection,
    keyed_bags,
)
from torch.testing import assert_close

import cuembed
from cuembed.torch import EmbeddingBagCollection, KeyedBags, optim

MIXED = {"users": "mean", "films": "max", "tags": "sum"}


def assert_agrees(ours, features, theirs=None):
    theirs = theirs or Separate(ours, sparse=ours.embedding_bags["tags"].sparse)
    ours.zero_grad()
    found, expected = ours(features).values(), theirs(features)
    assert_close(found, expected)
    found.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    "mode, sparse", [("sum", False), ("sum", True), ("mean", True), ("max", False), (MIXED, False)]
)
def test_values_and_gradients(pytorch, mode, sparse):
    assert_agrees(collection(pytorch.device, mode, sparse=sparse), keyed_bags(pytorch.device))


@pytest.mark.parametrize(
    "keys",
    [list(FEATURES), list(FEATURES)[::-1], ["tag", "other", "user", "seen", "bought", "more"]],
)
@pytest.mark.parametrize("nnz", [0, 50])
def test_keys_in_any_order_with_learned_weights(pytorch, keys, nnz):
    ours = collection(pytorch.device)
    assert_agrees(ours, keyed_bags(pytorch.device, keys=keys, nnz=nnz))
    weights = torch.rand(nnz, device=pytorch.device, requires_grad=True)
    features = keyed_bags(pytorch.device, keys=keys, nnz=nnz, weights=weights)
    outputs = ours(features).values(), Separate(ours)(features)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(out.square().sum(), weights) for out in outputs))


@pytest.mark.parametrize("kind", ["dense", "sparse", "frozen", "fused", "edited"])
@pytest.mark.parametrize(
    ("last", "is_compiled"),
    [
        (torch.bfloat16, False),
        (torch.float32, False),
        (torch.float64, False),
        (torch.bfloat16, True),
        (torch.float64, True),
    ],
    ids=str,
)
def test_tables_of_different_types(pytorch, last, kind, is_compiled):
    """All numbers are small integers, which every type holds exactly."""
    ours = collection(pytorch.device, sparse=kind == "sparse")
    with torch.no_grad():
        for table in ours.parameters():
            table.round_()
    theirs, bags = Separate(ours), ours.embedding_bags
    bags["users"].half(), bags["films"].bfloat16(), bags["tags"].to(last)
    for model in (ours, theirs):
        model.embedding_bags["users"].requires_grad_(kind != "frozen")
    fuses = kind in ("fused", "edited")
    optimizer = (optim.SGD if fuses else torch.optim.SGD)(ours.parameters(), 1)
    weights = torch.arange(50.0, device=pytorch.device).remainder(3).requires_grad_()
    features = keyed_bags(pytorch.device, weights=weights)
    torch.compiler.reset()
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours

    found, expected = run(features).values(), theirs(features)
    assert torch.equal(found, expected)
    assert found.dtype == torch.promote_types(last, torch.float32)
    expected.sum().backward()
    of_weights, weights.grad = weights.grad, None
    found.sum().backward()
    assert torch.equal(weights.grad, of_weights)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        if own.requires_grad:
            assert own.grad.dtype == own.dtype and own.grad.is_sparse == (kind == "sparse")
            assert torch.equal(own.grad.to_dense(), other.grad)
    if kind == "edited":
        assert bags["users"].weight.grad.sum().dtype == torch.float32
        for model in (ours, theirs):
            model.embedding_bags["films"].weight.grad.clamp_(max=1)
    optimizer.step()
    torch.optim.SGD(theirs.parameters(), 1).step()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0, check_dtype=False)


def test_the_result_by_name():
    pooled = collection("cpu")(keyed_bags("cpu"))
    assert pooled.keys() == list(FEATURES) and pooled.length_per_key() == [4, 8, 8, 3]
    assert torch.equal(pooled["bought"], pooled.values()[:, 12:20])
    assert torch.equal(pooled.to_dict()["bought"], pooled["bought"])
    with pytest.raises(KeyError):
        pooled["films"]


class WithLengths:
    def __init__(self, bags):
        self.keys, self.values = bags.keys, bags.values
        self.lengths = lambda: bags.offsets().diff().int()


def test_anything_with_lengths():
    ours, features = collection("cpu"), keyed_bags("cpu")
    assert torch.equal(ours(WithLengths(features)).values(), ours(features).values())


def test_the_state_dict_has_torchrecs_keys():
    keys = list(collection("cpu").state_dict())
    assert keys == [f"embedding_bags.{name}.weight" for name in TABLES]


def test_given_tables_are_shared():
    tied, plain = torch.nn.Parameter(torch.ones(3, 2)), torch.ones(3, 1)
    ours = EmbeddingBagCollection({"a": tied, "b": plain}, mode="sum")
    assert ours.embedding_bags["a"].weight is tied
    plain += 1
    features = KeyedBags(["a", "b"], torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3]))
    assert ours(features).values().tolist() == [[1, 1, 4]]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_frozen_table(pytorch, sparse):
    ours, features = collection(pytorch.device, sparse=sparse), keyed_bags(pytorch.device)
    theirs = Separate(ours, sparse)
    ours.embedding_bags["users"].requires_grad_(False)
    ours(features).values().sum().backward()
    theirs(features).sum().backward()
    assert ours.embedding_bags["users"].weight.grad is None
    assert_same_gradients(ours.embedding_bags["films"], theirs.embedding_bags["films"])


def test_it_follows_its_parameters(pytorch):
    with torch.device("meta"):
        ours = collection(None)
    assert ours(keyed_bags("meta")).values().shape == (5, 23)
    ours.load_state_dict(collection("cpu").state_dict(), assign=True)
    assert_agrees(ours, keyed_bags("cpu"))
    features = keyed_bags(pytorch.device)
    assert_agrees(ours.to(pytorch.device, torch.float64), features)
    table = ours.embedding_bags["tags"].weight
    table.data = torch.randn_like(table)
    with torch.inference_mode():
        ours(features)
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_agrees(twin, features)


def test_tables_are_freed_without_the_garbage_collector():
    ours = collection("cpu")
    ours(keyed_bags("cpu"))
    gc.disable()
    try:
        for release in (ours.double, ours.embedding_bags.clear):
            ours(keyed_bags("cpu"))
            storage = weakref.ref(ours.embedding_bags["films"].weight.untyped_storage())
            release()
            assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("keys", [list(FEATURES), ["other", *FEATURES]])
def test_bad_entries(pytorch, keys):
    ours = collection(pytorch.device)
    bad_index, bad_offset = (keyed_bags(pytorch.device, keys=keys) for _ in range(2))
    bad_index.values()[-1] = 1000
    bad_offset.offsets()[-1] += 1
    for features in (bad_index, bad_offset):
        with torch.no_grad(), pytest.raises((IndexError, ValueError), match=r"index|offset"):
            ours(features)
            cuembed.synchronize()


def test_bad_arguments():
    ours, good = collection("cpu"), keyed_bags("cpu")
    with pytest.raises(ValueError, match="no feature 'tag'"):
        ours(keyed_bags("cpu", keys=list(FEATURES)[:3]))
    with pytest.raises(ValueError, match="key twice"):
        ours(keyed_bags("cpu", keys=[*FEATURES, "tag"]))
    with pytest.raises(ValueError, match=r"4 keys \* batch \+ 1"):
        ours(KeyedBags(good.keys(), good.values(), good.offsets()[:-1]))
    with pytest.raises(TypeError, match="has type dict"):
        ours({"user": good.values()})
    with pytest.raises(ValueError, match="'cars', which is not a table"):
        EmbeddingBagCollection(TABLES, mode="sum", features={"car": "cars"})
    with pytest.raises(ValueError, match="mode names"):
        EmbeddingBagCollection(TABLES, mode={"users": "sum"})
    with pytest.raises(ValueError, match="mode is 'concat'"):
        EmbeddingBagCollection(TABLES, mode="concat")
    with pytest.raises(ValueError, match=r"expected \(rows, width\)"):
        EmbeddingBagCollection({"a": 5}, mode="sum")
    with pytest.raises(ValueError, match="named 'training'"):
        EmbeddingBagCollection({"training": (5, 2)}, mode="sum")
