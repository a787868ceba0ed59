"""Twenty steps equal those of torch.optim, with the default hyperparameters of each."""

import numpy as np
import pytest
from support.ops.batches import random_batch, seeded
from support.ops.checks import assert_matches
from support.targets import require_module

import cuembed

ROWS, WIDTH, BAGS, STEPS, LR = 200, 20, 16, 20, 0.05
PEERS = {"SGD": "SGD", "Adagrad": "Adagrad", "Adam": "SparseAdam"}


def run_both(target, ours, theirs, mode, dtype, names_every_row=False):
    """PyTorch runs in float64 on the CPU. Gradients have one sign, so no sum cancels."""
    torch, rng = require_module("torch"), seeded(mode)
    start = rng.normal(size=(ROWS, WIDTH)).astype(np.float32)
    table = target.put(start, dtype)
    parameter = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    our_opt, their_opt = ours(table), theirs(torch.optim, [parameter])
    for step in range(STEPS):
        batch = random_batch(rng, f"csr-{mode}", ROWS, bags=BAGS)
        if names_every_row:
            batch.indices, batch.offsets = rng.permutation(ROWS), np.arange(BAGS + 1) * ROWS // BAGS
        gradient = (rng.uniform(0.1, 1, (BAGS, WIDTH)) * (-1) ** step).astype(np.float32)
        t = cuembed.transpose(**batch.on(target), num_rows=ROWS)
        our_opt.step(target.put(gradient, dtype), t)

        indices, offsets = (torch.tensor(a).long() for a in (batch.indices, batch.offsets))
        their_opt.zero_grad()
        torch.nn.functional.embedding_bag(
            indices, parameter, offsets[:-1], mode=mode, sparse=not names_every_row
        ).backward(torch.tensor(gradient).double())
        with torch.sparse.check_sparse_tensor_invariants():
            their_opt.step()
    expected = parameter.detach().numpy()
    assert np.abs(expected - start).max() > LR
    # A few roundings in each step, at the size of the largest weight.
    assert_matches(target.get(table), expected, STEPS * 2.0**-23 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("name", PEERS)
def test_sparse_steps(pytorch, name, mode, dtype):
    run_both(
        pytorch,
        lambda table: getattr(cuembed.optim, name)(table, LR),
        lambda optim, parameters: getattr(optim, PEERS[name])(parameters, LR),
        mode,
        dtype,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ],
)
def test_momentum_and_decay_when_every_row_is_named(pytorch, name, options):
    run_both(
        pytorch,
        lambda table: getattr(cuembed.optim, name)(table, LR, **options),
        lambda optim, parameters: getattr(optim, name)(parameters, LR, **options),
        "sum",
        "float32",
        names_every_row=True,
    )
