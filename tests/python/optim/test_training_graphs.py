"""A captured training step waits for nothing, counts its steps and follows the rate."""

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded
from support.ops.checks import assert_rows
from support.optim.updates import Training
from support.tables.sets import make_model, make_set_batch

import cuembed


@pytest.mark.parametrize("lookups", [100, 50_000])
@pytest.mark.parametrize(
    ("rule", "call"),
    [(rule, "step") for rule in ("adam", "rowwise", "rowwise_adam")]
    + [("adam", "apply"), ("ftrl", "apply"), ("sgd", "dense")],
)
@pytest.mark.parametrize("is_set", [False, True], ids=["table", "set"])
def test_replays_equal_plain_steps(gpu, is_set, rule, call, lookups):
    rng = seeded(lookups)
    model = make_model(rng, [(500, 132), (70, 8)][: 1 + is_set], "mean+max")

    def fresh_bags():
        lengths = rng.multinomial(lookups, [1 / 40] * 40).reshape(len(model.tables), -1)
        batch = make_set_batch(rng, model, "csr", lengths)
        return [gpu.put(array, "int32") for array in (batch.indices, batch.offsets)]

    def prepare():
        tables = model.on(gpu, "float16") if is_set else gpu.put(model.tables[0], "float16")
        training = Training(gpu, rule, tables)

        def step():
            if is_set:
                out, t = tables.forward(*bags, return_transpose=True)
            else:
                out = cuembed.forward(tables, *bags, mode="mean")
                t = cuembed.transpose(*bags, num_rows=500, mode="mean")
            backward = tables.backward if is_set else cuembed.backward
            if call == "step":
                return training.opt.step(out, t)
            options = {"compressed": True, "capacity": 500} if call == "apply" else {}
            return training.opt.apply(backward(out, t, **options))

        return training, step

    bags, stream = fresh_bags(), gpu.new_stream()
    (captured, captured_step), (plain, plain_step) = prepare(), prepare()
    _, replay = gpu.capture(stream, captured_step)
    for number, lr in enumerate([0.02, 0.005, 0.01], 1):
        for buffer, values in zip(bags, fresh_bags(), strict=True):
            buffer[...] = values
        captured.opt.lr = plain.opt.lr = lr
        gpu.wait()
        replay()
        cuembed.synchronize(stream)
        plain_step()
        captured.assert_holds({**plain.read(), "step": number})


def test_a_replay_skips_a_bad_batch_and_goes_on(gpu):
    table, indices, stream = gpu.put(counting_table()), gpu.put([[1, 6]]), gpu.new_stream()
    opt, gradient = cuembed.optim.SGD(table, 1.0), gpu.put(np.ones((1, 4)), "float32")
    _, replay = gpu.capture(
        stream, lambda: opt.step(gradient, cuembed.transpose(indices, num_rows=6, mode="sum"))
    )
    replay()
    with pytest.raises(IndexError, match="index 6"):
        cuembed.synchronize(stream)
    indices[0, 1] = 4
    gpu.wait()
    replay()
    cuembed.synchronize(stream)
    assert_rows(gpu, table, [1, 1, 3, 4, 4, 6])
    assert gpu.get(opt.state_dict()["step"]) == 1


def test_what_needs_the_host_raises_and_the_capture_goes_on(gpu):
    table, stream = gpu.put(counting_table()), gpu.new_stream()
    opt, gradient = cuembed.optim.SGD(table, 1.0), gpu.put(np.ones((6, 4)), "float32")

    def step():
        for call in (
            lambda: cuembed.optim.Adam(table, 1.0),
            lambda: cuembed.TableSet([table], mode="sum"),
            lambda: setattr(opt, "lr", 0.5),
            lambda: opt.load_state_dict(opt.state_dict()),
        ):
            with pytest.raises(RuntimeError, match="captur"):
                call()
        opt.apply(gradient)

    _, replay = gpu.capture(stream, step)
    replay()
    cuembed.synchronize(stream)
    assert_rows(gpu, table, [0, 1, 2, 3, 4, 5])
