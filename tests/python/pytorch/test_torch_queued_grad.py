"""A queued gradient means one thing under every operation: the summed gradient of its rows."""

import sys
import threading

import numpy as np
import pytest
import torch
from support.pytorch.gradient_uses import EDITS, READS, SPARSE_EDITS, SPARSE_READS
from support.pytorch.torch_models import collection, keyed_bags
from support.runtime.memory import MB, memory_limit
from torch import nn
from torch.testing import assert_close

import cuembed
from cuembed.torch import Embedding, EmbeddingBag, optim

ROWS = torch.tensor([4, 1, 4, 2])
# Row 2 is named, and its gradient is zero.
UPSTREAM = torch.tensor([[1.0, -2, 3], [0.5, 4, -6], [2, 2, 2], [0, 0, 0]])


def table_of(values, device, kind=Embedding, **options):
    return kind.from_pretrained(values.to(device, copy=True), freeze=False, **options)


def queued(device, kind=optim.Adam, dtype=torch.float32, passes=1, scale=1, **options):
    table = table_of(torch.ones(6, 3, dtype=dtype), device)
    optimizer = kind(table.parameters(), 0.1, **options)
    for _ in range(passes):
        table(ROWS.to(device)).backward((UPSTREAM * scale).to(device, dtype))
    return table.weight, optimizer


def dense_gradient(device, passes=1):
    return torch.zeros(6, 3).index_add_(0, ROWS, UPSTREAM * passes).to(device)


@pytest.mark.parametrize("width", [2, 1 << 19], ids=["small", "large"])
def test_it_shares_no_memory_with_other_gradients(pytorch, width):
    table = table_of(torch.zeros(3, width), pytorch.device)
    position = nn.Parameter(torch.zeros(1, width, device=pytorch.device))
    optimizers = torch.optim.SGD([position], 1), optim.SGD(table.parameters(), 1)
    scaler, factors = torch.amp.GradScaler(pytorch.device), pytorch.put([3.0, 4.0] * (width // 2))
    out = table(pytorch.put([[1]])) + position[None]
    scaler.scale((out * factors.float()).sum()).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert torch.equal(table.weight[1], -factors.float())


@pytest.mark.parametrize("width", [2, 1 << 19], ids=["small", "large"])
@pytest.mark.parametrize("holder", ["caller", "hook", "retain_grad", "numpy"])
def test_whoever_else_holds_the_output_gradient_may_change_it(pytorch, width, holder):
    if holder == "numpy" and pytorch.on_gpu:
        pytest.skip("NumPy's memory is on the host")
    table = table_of(torch.zeros(3, width), pytorch.device)
    optimizer, out = optim.SGD(table.parameters(), 1), table(pytorch.put([1]))
    held = [torch.ones_like(out)]
    if holder == "hook":
        out.register_hook(held.append)
    elif holder == "retain_grad":
        out.retain_grad()
    elif holder == "numpy":
        array = np.ones((1, width), np.float32)
        out.register_hook(lambda _: torch.from_numpy(array))
    out.backward(held[0]) if holder == "caller" else (out * held[0]).sum().backward()
    if holder == "numpy":
        array[:] = 5
    (out.grad if holder == "retain_grad" else held[-1]).data.fill_(5)
    optimizer.step()
    assert table.weight[1].unique().tolist() == [-1]


def test_a_large_gradient_that_nothing_else_holds_is_not_copied(pytorch):
    table = table_of(torch.zeros(3, 1 << 19), pytorch.device)
    _optimizer, out, addresses = optim.SGD(table.parameters(), 1), table(pytorch.put([1])), []
    out.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    out.exp().sum().backward()
    (term,) = table.weight.grad._queue.read().addends
    assert [term.gradients.grad_output.data_ptr()] == addresses


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("cause", ["weight", "sum"])
def test_grad_scaler_skips_a_step_whose_sums_are_not_finite(pytorch, cause, unscales):
    bag = table_of(torch.ones(3, 2), pytorch.device, EmbeddingBag, mode="sum")
    optimizer, scaler = optim.SGD(bag.parameters(), 1), torch.amp.GradScaler(pytorch.device, 4)
    if cause == "weight":
        weights = pytorch.put([[1, np.inf]], "float32")
        loss = bag(pytorch.put([[0, 1]]), per_sample_weights=weights).tanh().sum()
    else:
        loss = (bag(pytorch.put([[0]] * 8)) * 2e37).sum()
    scaler.scale(loss).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert bag.weight.eq(1).all() and scaler.get_scale() == 2


def test_grad_scaler_takes_a_step_whose_overflow_reaches_no_row(pytorch):
    table = table_of(torch.ones(3, 1), pytorch.device, padding_idx=0)
    optimizer, scaler = optim.SGD(table.parameters(), 1), torch.amp.GradScaler(pytorch.device, 4)
    scaler.scale(table(pytorch.put([0, 1]))).backward(pytorch.put([[np.inf], [1]], "float32"))
    scaler.step(optimizer)
    assert table.weight[:, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("read", READS)
def test_a_read_gives_what_it_would_of_the_dense_gradient(pytorch, read, passes):
    weight, _optimizer = queued(pytorch.device, passes=passes)
    assert_close(READS[read](weight.grad), READS[read](dense_gradient(pytorch.device, passes)))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_read_changes_a_bit_of_the_step(pytorch, dtype, passes):
    options = {"dtype": dtype, "passes": passes, "scale": 0.37, "decoupled_decay": 0.5}
    expected, optimizer = queued(pytorch.device, **options)
    optimizer.step()
    assert expected[2, 0] < 1, "a named row whose gradient is zero decays too"
    for name, read in READS.items():
        weight, optimizer = queued(pytorch.device, **options)
        read(weight.grad)
        optimizer.step()
        assert torch.equal(weight, expected), name


@pytest.mark.parametrize(
    "touch",
    [
        lambda weight: None,
        lambda weight: weight.grad.isnan().any(),
        lambda weight: weight.grad.view(-1).max(),
        lambda weight: weight.grad.add_(torch.zeros_like(weight)),
        lambda weight: setattr(weight, "grad", weight.grad.clone()),
        lambda weight: nn.utils.clip_grad_norm_([weight], 1000),
    ],
)
@pytest.mark.parametrize("is_hooked", [False, True])
def test_sums_beyond_float16_stay_in_float32(pytorch, touch, is_hooked):
    table = table_of(torch.ones(2, 1, dtype=torch.float16), pytorch.device)
    optimizer = optim.Adagrad(table.parameters(), 0.1, stochastic_rounding=False)
    if is_hooked:
        table.weight.register_hook(lambda grad: print(grad.abs().max()))
    table(pytorch.put([1] * 4)).backward(pytorch.put([[25_000]] * 4, "float16"))
    assert table.weight.grad.isfinite().all()
    assert table.weight.grad.norm() == table.weight.grad.float()[1, 0] == 4 * 24_992
    touch(table.weight)
    optimizer.step()
    assert_close(table.weight, pytorch.put([[1], [0.9]], "float16"))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_the_dense_gradients_and_keeps_its_rows_named(pytorch, edit):
    weight, optimizer = queued(pytorch.device, optim.SGD, weight_decay=1)
    expected, view = dense_gradient(pytorch.device), weight.grad[1:]
    for grad in (weight.grad, expected):
        EDITS[edit](grad)
    assert_close(weight.grad, expected)
    assert_close(view, expected[1:])
    is_named = expected.any(1).index_fill_(0, ROWS.to(pytorch.device), True)
    optimizer.step()
    assert_close(weight, 1 - 0.1 * (expected + is_named[:, None]))


def test_reads_and_edits_of_named_rows_need_no_dense_copy(pytorch):
    # The table is one row, over and over, and its dense gradient would take 480 MB.
    rows, upstream = ROWS.to(pytorch.device), UPSTREAM.to(pytorch.device)
    weight = nn.Parameter(torch.zeros(1, 3, device=pytorch.device).expand(40_000_000, 3), False)
    _optimizer = optim.SGD([weight])
    cuembed.torch.embedding(rows, weight.requires_grad_()).backward(upstream)
    by_rows = ("row norms", "row maxima")
    with memory_limit(pytorch, 200 * MB):
        for name, operation in (*SPARSE_READS.items(), *SPARSE_EDITS.items()):
            if name not in by_rows:
                operation(weight.grad)


def test_it_can_be_read_and_edited_in_inference_mode(pytorch):
    weight, optimizer = queued(pytorch.device, optim.SGD)
    with torch.inference_mode():
        weight.grad.detach()[4].mul_(weight.grad.norm() * 0 + 2)
    optimizer.step()
    assert_close(weight[4], 1 - 0.2 * dense_gradient(pytorch.device)[4])


def test_a_write_that_would_be_lost_is_refused():
    weight, _optimizer = queued("cpu")
    with pytest.raises(ValueError, match="read-only"):
        weight.grad.numpy()[0] = 1
    with pytest.raises(TypeError, match="cannot change the shape"):
        weight.grad.t_()


def test_one_table_of_a_collection_is_edited_alone(pytorch):
    models = [collection(pytorch.device) for _ in range(2)]
    for model, kind in zip(models, (optim.SGD, torch.optim.SGD), strict=True):
        optimizer = kind(model.parameters(), 0.1)
        model(keyed_bags(pytorch.device)).values().sin().sum().backward()
        model.embedding_bags["films"].weight.grad.mul_(3)
        model.embedding_bags["tags"].weight.grad.zero_()
        optimizer.step()
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("edit", ["scale", "clamp", "fill a row", "decay"])
def test_an_edited_gradient_of_a_bad_batch_changes_nothing(torch_gpu, edit):
    table = table_of(torch.ones(6, 3), "cuda")
    optimizer, out = optim.SGD(table.parameters(), 1), table(torch_gpu.put([1, 6]))
    with pytest.raises(IndexError):
        cuembed.synchronize()
    out.sum().backward()
    EDITS[edit](table.weight.grad)
    optimizer.step()
    assert table.weight.eq(1).all()


def in_threads(count, work):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_backward_passes_of_several_threads_all_count(pytorch, switch_often):
    table = table_of(torch.zeros(2, 1), pytorch.device)
    optimizer, row = optim.SGD(table.parameters(), 0.25), pytorch.put([1])
    for _ in range(1500):
        optimizer.zero_grad()
        in_threads(4, lambda: table(row).sum().backward())
        optimizer.step()
    assert table.weight[1].item() == -1500


@pytest.fixture
def switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("way", ["one optimizer", "an optimizer each", "add", "accumulate"])
def test_updates_of_several_threads_all_count(backend, way):
    table, ones = (
        backend.zeros((2, 1 << 14), "float32"),
        backend.put(np.ones((1, 1 << 14)), "float32"),
    )
    row, shared = backend.put([1]), cuembed.optim.SGD(table, 1)
    t = cuembed.transpose(row, num_rows=2, mode="concat")

    def work():
        own = cuembed.optim.SGD(table, 1) if way == "an optimizer each" else shared
        for _ in range(300):
            if way == "add":
                cuembed.group_index_add([table], [row], [ones])
            elif way == "accumulate":
                cuembed.backward(ones, t, out=table, accumulate=True)
            else:
                own.step(ones, t)

    in_threads(4, work)
    assert np.unique(np.abs(backend.get(table[1]))).tolist() == [1200]


def test_updates_on_several_streams_all_count(torch_gpu):
    table, ones = torch.zeros(1, 1 << 20, device="cuda"), torch.ones(1, 1 << 20, device="cuda")
    optimizer = cuembed.optim.SGD(table, 1)
    t = cuembed.transpose(torch_gpu.put([0]), num_rows=1, mode="concat")

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(300):
                optimizer.step(ones, t)

    torch_gpu.wait()
    in_threads(4, work)
    torch_gpu.wait()
    assert table.unique().tolist() == [-1200]
