"""Autograd of the group, jagged and matrix-vector operations."""

import pytest

torch = pytest.importorskip("torch")

import cuembed.torch as ours  # noqa: E402


@pytest.fixture
def device(pytorch):
    torch.manual_seed(0)
    return pytorch.device


def leaf(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def select(first, second, rows, _):
    return tuple(ours.group_index_select([first, second], [rows, rows[:2]]))


def add(first, second, rows, _):
    targets = [first.clone(), torch.zeros_like(second)]
    ours.group_index_add(targets, [rows, rows[:2]], [first[:3] * 2, second[:2]])
    return tuple(targets)


def add_to_views(first, second, rows, _):
    whole = torch.cat([first, second], dim=1)
    ours.group_index_add([whole[:, :3], whole[:, 3:]], [rows, rows], [first[:3], second[2:]])
    return (whole,)


def convert(first, second, _, offsets):
    dense = ours.jagged_to_dense(first, offsets, 2, pad=-1)
    searched = ours.dense_to_jagged(dense * second[0, 0], offsets, total=5)
    ids = ours.bag_ids(offsets, total=5)
    return dense, searched, ours.dense_to_jagged(dense, offsets, bag_ids=ids)


def convert_without_total(first, second, _, offsets):
    dense = torch.stack([first[:2], first[2:4], first[3:]]) * second[0, 0]
    return (ours.dense_to_jagged(dense, offsets) + ours.bag_ids(offsets).sum(),)


def score(first, second, *_):
    return ours.gemv(first, second[:3, 0]), ours.gemv(first.t(), second[:, 1])


MODELS = [select, add, add_to_views, convert, convert_without_total, score]


def arguments(device):
    rows, offsets = (torch.tensor(numbers, device=device) for numbers in ([4, 1, 4], [0, 4, 4, 5]))
    return leaf(device, 5, 3), leaf(device, 5, 2), rows, offsets


def outputs_and_gradients(model, inputs):
    outs = model(*inputs)
    return outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), inputs[:2])


@pytest.mark.parametrize("model", MODELS)
def test_first_and_second_derivatives(device, model):
    inputs = arguments(device)
    assert torch.autograd.gradcheck(model, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(model, inputs, fast_mode=True)


@pytest.mark.parametrize("model", MODELS)
def test_compiled_equals_eager(device, model):
    inputs = arguments(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = outputs_and_gradients(model, inputs)
    torch.testing.assert_close(outputs_and_gradients(compiled, inputs), expected)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), expected[0])


def test_inductor_and_export_equal_eager(device):
    class All(torch.nn.Module):
        def forward(self, *inputs):
            return tuple(out for model in (select, add, convert, score) for out in model(*inputs))

    inputs = arguments(device)
    expected = outputs_and_gradients(All(), inputs)
    exported = torch.export.export(All(), inputs).module()
    torch.testing.assert_close(outputs_and_gradients(exported, inputs), expected)
    if device == "cuda":  # on the CPU it compiles C++ for a minute
        compiled = torch.compile(All(), fullgraph=True)
        torch.testing.assert_close(outputs_and_gradients(compiled, inputs), expected)


def test_the_operators_describe_themselves_rightly(device):
    first, second, rows, offsets = arguments(device)
    operators = torch.ops.cuembed
    for operator, *given in [
        (operators.group_index_select, [first, second], [rows, rows[:1]]),
        (operators.group_index_scatter, [leaf(device, 3, 2)], [rows], [5]),
        (operators.group_index_add_, [first.detach().clone()], [rows], [first.detach()[:3]]),
        (operators.jagged_to_dense, first, offsets, 2, 1.5),
        (operators.dense_to_jagged, leaf(device, 3, 2, 4), offsets, 5, None),
        (operators.bag_ids, offsets.int(), 5),
        (operators.gemv, first, leaf(device, 3), torch.float32),
    ]:
        torch.library.opcheck(operator, given, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sums_give_broadcast_gradients(device, dtype):
    table = leaf(device, 5, 4, dtype=dtype)
    rows, offsets = torch.tensor([1, 1, 4], device=device), torch.tensor([0, 4, 5], device=device)

    def gradient(out):
        (grad,) = torch.autograd.grad(out.sum(), table)
        assert grad.dtype == dtype and (grad == grad[:, :1]).all()
        return grad[:, 0].tolist()

    assert gradient(ours.group_index_select([table], [rows])[0]) == [0, 2, 0, 0, 1]
    assert gradient(ours.jagged_to_dense(table, offsets, 2)) == [1, 1, 0, 0, 1]
    assert gradient(ours.dense_to_jagged(table[None], offsets[:2])) == [1, 1, 1, 1, 0]
    twos = torch.full((4,), 2.0, device=device)
    assert gradient(ours.gemv(table, twos, out_dtype=torch.float32)) == [2] * 5
    target = torch.zeros(5, 4, device=device)
    ours.group_index_add([target], [rows], [table[:3]])
    assert gradient(target) == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_gradients_of_a_select_equal_pytorchs(device, dtype):
    tables = [leaf(device, 700, width, dtype=dtype) for width in (4, 16, 48, 136)]
    indices = [torch.randint(600, (900,), device=device) for _ in tables]
    outs = ours.group_index_select(tables, indices)
    grads = [torch.randint_like(out, -4, 5) for out in outs]
    theirs = [table[rows] for table, rows in zip(tables, indices, strict=True)]
    expected = torch.autograd.grad(theirs, tables, grads)
    torch.testing.assert_close(torch.autograd.grad(outs, tables, grads), expected, rtol=0, atol=0)


def test_unused_and_frozen_members_get_no_gradient(device):
    used, unused, frozen = leaf(device, 5, 2), leaf(device, 5, 2), leaf(device, 5, 2).detach()
    outs = ours.group_index_select([used, unused, frozen], [torch.tensor([1], device=device)] * 3)
    (outs[0] + outs[2]).sum().backward()
    assert used.grad[:, 0].tolist() == [0, 1, 0, 0, 0]
    assert unused.grad is None


def test_a_leaf_is_changed_only_without_grad(device):
    table, rows = leaf(device, 5, 2), torch.tensor([1], device=device)
    before, ones = table.detach().clone(), torch.ones(1, 2, device=device)
    for target in (table, table[:3]):
        with pytest.raises(RuntimeError, match="leaf that requires grad"):
            ours.group_index_add([target], [rows], [ones])
    assert torch.equal(table, before)
    with torch.no_grad():
        ours.group_index_add([table], [rows], [ones])
    assert torch.equal(table[1], before[1] + 1)


def test_a_change_before_backward_is_noticed(device):
    first, _, rows, _ = arguments(device)
    (out,) = ours.group_index_select([first], [rows])
    rows[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_what_autograd_would_miss_is_refused(device):
    first, _, _, offsets = arguments(device)
    with pytest.raises(TypeError, match=r"indices\[0\] has type list"):
        ours.group_index_select([first], [[0]])
    with pytest.raises(TypeError, match="pad is a tensor"):
        ours.jagged_to_dense(first, offsets, 2, pad=first[0, 0])
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lambda x: ours.gemv(x, x[0]), (first,), (first,))
