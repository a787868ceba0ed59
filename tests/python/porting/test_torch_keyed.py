"""The ways to make and move a `KeyedBags`, and what a `KeyedEmbeddings` offers."""

import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.pytorch.torch_models import collection, keyed_bags  # noqa: E402
from torch import tensor  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from cuembed.torch import EmbeddingCollection, KeyedBags, KeyedEmbeddings  # noqa: E402

LARGE = 2**62 + 1
BAGS = {"user": [5, 9, LARGE], "seen": [[1, 2], [], [LARGE]]}
EXPECTED = ["user", "seen"], [5, 9, LARGE, 1, 2, LARGE], [0, 1, 2, 3, 5, 5, 6]


def contents(batch):
    assert batch.values().dtype == batch.offsets().dtype == torch.int64
    return batch.keys(), batch.values().tolist(), batch.offsets().tolist()


def test_from_lengths(pytorch):
    keys, values = EXPECTED[0], tensor(EXPECTED[1], device=pytorch.device)
    lengths = tensor([1, 1, 1, 2, 0, 1], dtype=torch.int32, device=pytorch.device)
    batch = KeyedBags(keys, values, lengths=lengths)
    assert contents(batch) == EXPECTED and batch.lengths().tolist() == lengths.tolist()
    assert (batch.stride(), batch.length_per_key()) == (3, [3, 3])
    assert contents(KeyedBags.from_lengths(keys, values, lengths.view(2, 3))) == EXPECTED
    for wrong in (lengths.view(3, 2), lengths[:5]):
        with pytest.raises(ValueError, match="lengths has shape"):
            KeyedBags.from_lengths(keys, values, wrong)
    for options in ({}, {"offsets": lengths, "lengths": lengths}, {"lengths": lengths.float()}):
        with pytest.raises(TypeError, match="lengths"):
            KeyedBags(keys, values, **options)


def test_from_dict(pytorch):
    seen = [tensor(bag, device=pytorch.device) for bag in BAGS["seen"]]
    nested = torch.nested.nested_tensor([bag.long() for bag in seen], layout=torch.jagged)
    user = tensor(BAGS["user"], device=pytorch.device)
    for users in (BAGS["user"], np.array(BAGS["user"]), user, user[:, None], list(user.cpu())):
        for bags in (BAGS["seen"], list(map(np.array, BAGS["seen"])), seen, nested):
            assert contents(KeyedBags.from_dict({"user": users, "seen": bags})) == EXPECTED
    assert KeyedBags.from_dict({"user": user, "seen": BAGS["seen"]}).device() == user.device
    assert contents(KeyedBags.from_dict({"a": [[], []]})) == (["a"], [], [0, 0, 0])
    assert KeyedBags.from_dict({"a": [], "b": []}).length_per_key() == [0, 0]


def test_from_dict_takes_the_hashes_that_numpy_and_pandas_hold():
    bags = [np.array([2**63 + 1, 5], np.uint64), np.array([2**62 + 1])]
    for given in (bags, pytest.importorskip("pandas").Series(bags, index=[1, 0])):
        expected = ["a"], [1 - 2**63, 5, 2**62 + 1], [0, 2, 3]
        assert contents(KeyedBags.from_dict({"a": given})) == expected


def test_weights_of_some_keys():
    batch = KeyedBags.from_dict(BAGS, {"seen": [[2, 3], [], [0.5]]})
    assert batch.weights_or_none().tolist() == [1, 1, 1, 2, 3, 0.5]
    assert KeyedBags.from_dict(BAGS).weights_or_none() is None
    learned = torch.ones(3, requires_grad=True)
    KeyedBags.from_dict(BAGS, {"user": learned}).weights_or_none().sum().backward()
    assert learned.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("bags", "weights", "error"),
    [
        ([1], None, ValueError),
        ([1.0, 2.0], None, TypeError),
        (["a", "b"], None, TypeError),
        ([[1], 2], None, TypeError),
        ({0: 5, 1: 6}, None, TypeError),
        ({5, 6}, None, TypeError),
        (np.ma.array([5, 6], mask=[0, 1]), None, TypeError),
        (torch.ones(2, 2, 2, dtype=torch.int64), None, ValueError),
        ((tensor([1, 2]), tensor([1, 1])), None, TypeError),
        ([[1, 2], []], [[1.0], [1.0]], ValueError),
    ],
)
def test_a_bad_key_is_named(bags, weights, error):
    with pytest.raises(error, match="'bad'"):
        KeyedBags.from_dict({"good": [1, 2], "bad": bags}, weights and {"bad": weights})


def test_from_arrow():
    pytest.importorskip("pyarrow")
    assert contents(KeyedBags.from_arrow(BAGS)) == EXPECTED
    assert KeyedBags.from_arrow(BAGS, ["seen"]).keys() == ["seen"]


def test_the_host_keeps_the_lengths_of_a_moved_batch(pytorch):
    batch = KeyedBags.from_dict(BAGS, {"user": [1.0, 2.0, 3.0]}).to(pytorch.device)
    assert contents(batch) == EXPECTED and batch.length_per_key_or_none() == [3, 3]
    assert batch.weights_or_none().device == batch.offsets().device == batch.device()
    batch.offsets().copy_(tensor([0, 0, 0, 1, 2, 3, 6]))
    assert batch.length_per_key() == [1, 5]


def test_the_host_forgets_lengths_that_were_overwritten():
    batch = KeyedBags.from_dict(BAGS).to("meta")
    assert batch.length_per_key() == [3, 3]
    batch.offsets().zero_()
    assert batch.length_per_key_or_none() is None


def collate(samples):
    return KeyedBags.from_dict({key: [sample[key] for sample in samples] for key in BAGS})


def test_a_data_loader_with_workers(pytorch):
    samples = [dict(zip(BAGS, row, strict=True)) for row in zip(*BAGS.values(), strict=True)] * 2
    options = {"num_workers": 1, "pin_memory": pytorch.on_gpu}
    batches = list(DataLoader(samples, batch_size=3, collate_fn=collate, **options))
    assert list(map(contents, batches)) == [EXPECTED] * 2
    assert contents(pickle.loads(pickle.dumps(batches[0]))) == EXPECTED
    assert batches[0].values().is_pinned() == pytorch.on_gpu


def test_a_copy_on_a_side_stream(torch_gpu):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    pinned = KeyedBags.from_dict(BAGS, {"user": [1.0, 2.0, 3.0]}).pin_memory()
    assert pinned.offsets().is_pinned() and pinned.weights_or_none().is_pinned()
    with torch.cuda.stream(side):
        batch = pinned.to("cuda", non_blocking=True)
    main.wait_stream(side)
    batch.record_stream(main)
    assert contents(batch) == EXPECTED


def test_a_batch_is_made_and_its_result_regrouped_under_the_compiler(pytorch):
    tables, batch = collection(pytorch.device), keyed_bags(pytorch.device)

    def regrouped(values, lengths):
        pooled = tables(KeyedBags(batch.keys(), values, lengths=lengths).to(pytorch.device))
        return KeyedEmbeddings.regroup_as_dict([pooled], [["tag", "user"], ["seen"]], ["a", "b"])

    pooled = tables(batch)
    expected = {"a": torch.cat([pooled["tag"], pooled["user"]], 1), "b": pooled["seen"]}
    for run in (regrouped, torch.compile(regrouped, fullgraph=True, backend="aot_eager")):
        assert_close(run(batch.values(), batch.lengths()), expected)
    assert pooled.offset_per_key() == [0, 4, 12, 20, 23]
    assert pooled.to("cpu").device().type == "cpu"


def test_a_dict_of_tensors_is_joined_under_the_compiler():
    def joined(user, seen):
        batch = KeyedBags.from_dict({"user": user, "seen": seen})
        return batch.values(), batch.offsets()

    compiled = torch.compile(joined, fullgraph=True, backend="aot_eager")
    values, offsets = compiled(tensor([5, 9]), tensor([[1, 2], [3, 4]]))
    assert (values.tolist(), offsets.tolist()) == ([5, 9, 1, 2, 3, 4], [0, 1, 2, 4, 6])


def test_a_batch_and_its_results_load_as_weights_only(tmp_path):
    batch = keyed_bags("cpu")
    rows = EmbeddingCollection(dict.fromkeys(batch.keys(), (100, 2)))(batch)
    saved = [batch, collection("cpu")(batch), *rows.values()]
    torch.save(saved, tmp_path / "batch.pt")
    loaded = torch.load(tmp_path / "batch.pt", weights_only=True)
    assert_close([own.values() for own in loaded], [own.values() for own in saved])
