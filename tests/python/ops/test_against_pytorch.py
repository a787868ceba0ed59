"""Results and gradients beside those of PyTorch's CPU kernels and autograd, in float64."""

import numpy as np
import pytest
from support.ops.batches import make_table, random_batch, seeded, small_integers
from support.ops.checks import assert_matches

import cuembed

torch = pytest.importorskip("torch")
F = torch.nn.functional


def compare(target, table, indices, offsets, mode, weights=None, padding_idx=None):
    leaf = torch.tensor(table, requires_grad=True)
    factors = None if weights is None else torch.tensor(weights, requires_grad=True)
    expected = F.embedding_bag(
        torch.tensor(indices).long(),
        leaf,
        None if offsets is None else torch.tensor(offsets).long(),
        mode=mode,
        per_sample_weights=factors,
        padding_idx=padding_idx,
        include_last_offset=offsets is not None,
    )
    gradient = small_integers(seeded(0), expected.shape) + 0.5
    expected.backward(torch.tensor(gradient))

    given = {"indices": indices, "offsets": offsets, "weights": weights}
    bags = {name: target.put(array) for name, array in given.items() if array is not None}
    bags.update(mode=mode, padding_idx=padding_idx)
    our_table, our_gradient = target.put(table), target.put(gradient)
    out, t = cuembed.forward(our_table, **bags, return_transpose=True)
    assert_matches(target.get(out), expected.detach().numpy(), 1e-12)
    assert_matches(target.get(cuembed.backward(our_gradient, t)), leaf.grad.numpy(), 1e-11)
    if weights is not None:
        of_weights = cuembed.weights_grad(our_gradient, our_table, **bags)
        assert_matches(target.get(of_weights), factors.grad.numpy(), 1e-11)


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "sum-weighted", "mean", "max"])
@pytest.mark.parametrize("layout", ["fixed", "csr"])
def test_embedding_bag(backend, layout, mode, padding_idx):
    rng = seeded(layout, mode)
    batch = random_batch(rng, f"{layout}-{mode}", 50, padding_idx=padding_idx)
    weights = None if batch.weights is None else rng.normal(size=batch.weights.shape)
    table = make_table(rng, 50, 10) / 3
    compare(backend, table, batch.indices, batch.offsets, batch.mode, weights, padding_idx)


@pytest.mark.parametrize("nan_at", [0, 1, 50_000, 99_998])
@pytest.mark.parametrize("layout", ["fixed", "csr"])
def test_max_across_chunks_with_a_nan_and_a_tie(backend, layout, nan_at):
    table = np.repeat([[1.0], [2.0], [9.0], [9.0], [np.nan]], 4, axis=1)
    indices = np.arange(100_000) % 2
    indices[[0, -1]] = 3, 2
    indices[nan_at] = 4
    if layout == "fixed":
        compare(backend, table, indices[None], None, "max")
    else:
        compare(backend, table, indices, np.array([0, 100_000]), "max")


@pytest.mark.parametrize("hotness", [1, 3, 300])
def test_max_of_nan_infinity_and_negative_numbers(backend, hotness):
    rng = seeded(hotness)
    table = rng.choice([np.nan, -np.inf, np.inf, -3, -1, -1], (40, 9))
    table[:, 0] = -np.inf
    compare(backend, table, rng.integers(0, 40, (60, hotness)), None, "max", padding_idx=7)


def test_embedding(backend):
    rng = seeded(1)
    table, indices = rng.normal(size=(30, 7)), rng.integers(0, 30, (4, 5, 3))
    expected = F.embedding(torch.tensor(indices), torch.tensor(table)).numpy()
    out = cuembed.forward(backend.put(table), backend.put(indices), mode="concat")
    assert_matches(backend.get(out), expected)


def test_weighted_mean_by_autograd(backend):
    rng = seeded(2)
    indices, gradient = rng.integers(0, 30, (20, 6)), rng.normal(size=(20, 7))
    table = torch.tensor(rng.normal(size=(30, 7)), requires_grad=True)
    weights = torch.tensor(rng.random((20, 6)) + 0.1, requires_grad=True)
    expected = (table[indices] * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
    expected.backward(torch.tensor(gradient))

    our_table, our_gradient = backend.put(table.detach().numpy()), backend.put(gradient)
    bags = {"indices": indices.tolist(), "mode": "mean", "weights": weights.tolist()}
    out, t = cuembed.forward(our_table, **bags, return_transpose=True)
    of_weights = cuembed.weights_grad(our_gradient, our_table, **bags)
    assert_matches(backend.get(out), expected.detach().numpy(), 1e-13)
    assert_matches(backend.get(cuembed.backward(our_gradient, t)), table.grad.numpy(), 1e-13)
    assert_matches(backend.get(of_weights), weights.grad.numpy(), 1e-13)
