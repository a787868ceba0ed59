"""`embedding` and `embedding_bag` against torch.nn.functional, on every combination of options."""

import inspect
import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import cuembed.torch
from cuembed.torch import embedding, embedding_bag

ROWS = 12
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SHARED = {
    "padding_idx": [None, 0, -2],
    "max_norm": [None, 1.5],
    "scale_grad_by_freq": [False, True],
    "sparse": [False, True],
}


def combinations(**axes):
    for seed, values in enumerate(itertools.product(*axes.values())):
        torch.manual_seed(seed)
        yield dict(zip(axes, values, strict=True))


def one_of(*choices):
    return choices[int(torch.randint(len(choices), ()))]


def results(function, table, indices, grad_output, options):
    """The output, the table after any renorm, and the gradients."""
    options = dict(options)
    leaves = [table.clone().requires_grad_()]
    if options.get("per_sample_weights") is not None:
        leaves.append(options["per_sample_weights"].to(table.dtype, copy=True).requires_grad_())
        options["per_sample_weights"] = leaves[1]
    out = function(indices, leaves[0], **options)
    out.backward(grad_output.to(table.dtype))
    return [out.detach(), leaves[0].detach(), *(leaf.grad for leaf in leaves)]


def compare(ours, theirs, dtype, indices, out_shape, options):
    """PyTorch runs in float64, as it adds up 16-bit gradients in their own type."""
    device, width = indices.device, one_of(1, 5, 8, 33)
    table = torch.randn(ROWS, width).to(device, dtype)
    grad_output = torch.randn(*out_shape, width).to(device, dtype)
    options = options | {"norm_type": one_of(1.0, 2.0)}
    found = results(ours, table, indices, grad_output, options)
    assert found[2].is_sparse == options["sparse"]
    if options["sparse"]:
        rows = found[2]._indices()[0]
        assert rows.tolist() == sorted(set(rows.tolist()))

    if options.get("offsets") is None and "mode" in options:
        # It means nothing for fixed bags, but some releases of PyTorch then lose the last one.
        options["include_last_offset"] = False
    renormed = table.clone()
    if options["max_norm"] is not None:
        functional.embedding(indices, renormed, None, options["max_norm"], options["norm_type"])
    assert torch.equal(found[1], renormed)
    # PyTorch cannot scale a sparse gradient, and pooling on the CPU takes another row's count.
    cannot_scale = options["sparse"] or ("mode" in options and not indices.is_cuda)
    by_hand = options["scale_grad_by_freq"] and cannot_scale
    plain = options | {"max_norm": None} | ({"scale_grad_by_freq": False} if by_hand else {})
    plain["sparse"] &= indices.dim() > 0  # It has no sparse gradient for a lone index.
    expected = results(theirs, renormed.double(), indices, grad_output, plain)
    if by_hand:
        counts = torch.bincount(indices.reshape(-1), minlength=ROWS).clamp(min=1)
        expected[2] = expected[2].to_dense() / counts[:, None]
    for own, other in zip(found, expected, strict=True):
        assert own.dtype == dtype
        assert_close(
            own.to_dense().double(),
            other.to_dense(),
            rtol=TOLERANCE[dtype],
            atol=min(TOLERANCE[dtype], 1e-5),
            msg=lambda text: f"{options}: {text}",
        )


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_embedding_agrees(pytorch, dtype):
    for options in combinations(shape=[(), (40,), (3, 2, 7)], **SHARED):
        shape = options.pop("shape")
        indices = torch.randint(ROWS, shape).to(pytorch.device, one_of(torch.int32, torch.int64))
        compare(embedding, functional.embedding, dtype, indices, shape, options)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_embedding_bag_agrees(pytorch, dtype, mode):
    for options in combinations(
        is_fixed=[True, False], include_last_offset=[False, True], **SHARED
    ):
        if mode == "max" and (options["sparse"] or options["scale_grad_by_freq"]):
            continue
        index_type = one_of(torch.int32, torch.int64)
        indices = torch.randint(ROWS, (9, 4)).to(pytorch.device, index_type)
        if not options.pop("is_fixed"):
            indices = indices.view(-1)
            offsets = torch.randint(37, (10,)).sort().values
            offsets[0], offsets[4], offsets[9] = 0, offsets[3], 36
            count = 10 if options["include_last_offset"] else 9
            options["offsets"] = offsets[:count].to(pytorch.device, index_type)
        options["mode"] = "sum" if mode == "weighted" else mode
        if mode == "weighted":
            options["per_sample_weights"] = torch.randn(indices.shape).to(pytorch.device, dtype)
        compare(embedding_bag, functional.embedding_bag, dtype, indices, (9,), options)


@pytest.mark.parametrize("name", ["embedding", "embedding_bag"])
def test_the_signatures_are_pytorchs(name):
    def listed(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert listed(cuembed.torch) == listed(functional)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_weighted_mean_divides_by_the_weights(pytorch, sparse):
    table = torch.randn(ROWS, 5, device=pytorch.device, requires_grad=True)
    indices = torch.randint(ROWS, (7, 3), device=pytorch.device)
    weights = (torch.rand(7, 3, device=pytorch.device) + 0.5).requires_grad_()
    out = embedding_bag(indices, table, sparse=sparse, per_sample_weights=weights)
    expected = (table[indices] * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
    assert_close(out, expected)
    grad_output = torch.randn_like(out)
    found = torch.autograd.grad(out, (table, weights), grad_output)
    assert found[0].is_sparse == sparse and (not sparse or found[0].is_coalesced())
    assert_close(
        (found[0].to_dense(), found[1]),
        torch.autograd.grad(expected, (table, weights), grad_output),
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_gradcheck_of_bags(pytorch, mode):
    torch.manual_seed(0)
    like = {"device": pytorch.device, "dtype": torch.float64}
    table = torch.randn(6, 3, **like, requires_grad=True)
    weights = None if mode == "max" else (torch.rand(7, **like) + 0.5).requires_grad_()
    indices = torch.tensor([1, 4, 1, 0, 5, 2, 4], device=pytorch.device)
    offsets = torch.tensor([0, 3, 3, 5], device=pytorch.device)

    def pool(table, weights):
        options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 2}
        return embedding_bag(indices, table, offsets, **options)

    assert torch.autograd.gradcheck(pool, (table, weights))


def test_embedding_has_second_derivatives(pytorch):
    table = torch.randn(6, 3, device=pytorch.device, dtype=torch.float64, requires_grad=True)
    indices = torch.tensor([[1, 4], [1, 0]], device=pytorch.device)
    assert torch.autograd.gradcheck(lambda table: embedding(indices, table), table)
    assert torch.autograd.gradgradcheck(lambda table: embedding(indices, table).sin(), table)


def test_bags_refuse_a_second_derivative(pytorch):
    table = torch.ones(6, 3, device=pytorch.device, requires_grad=True)
    indices = torch.tensor([[1, 4]], device=pytorch.device)
    weights = torch.ones(1, 2, device=pytorch.device, requires_grad=True)
    out = embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    (grad,) = torch.autograd.grad(out.sum(), table, create_graph=True)
    assert grad[:, 0].tolist() == [0, 1, 0, 0, 1, 0]
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


def test_only_the_weights_need_a_gradient(pytorch):
    table = torch.arange(6.0, device=pytorch.device).view(3, 2)
    weights = torch.ones(1, 2, device=pytorch.device, requires_grad=True)
    indices = torch.tensor([[2, 0]], device=pytorch.device)
    embedding_bag(indices, table, mode="sum", per_sample_weights=weights).sum().backward()
    assert weights.grad.tolist() == [[9, 1]]


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_backward_twice_needs_a_retained_graph(pytorch, mode):
    table = torch.arange(6.0, device=pytorch.device).view(3, 2).requires_grad_()
    total = embedding_bag(torch.tensor([[2]], device=pytorch.device), table, mode=mode).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert table.grad[:, 0].tolist() == [0, 0, 2]
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("bags", [0, 2])
def test_no_indices(pytorch, sparse, bags):
    table = torch.ones(3, 2, device=pytorch.device, requires_grad=True)
    nothing = torch.zeros(0, dtype=torch.int64, device=pytorch.device)
    options = {"sparse": sparse, "max_norm": 1.0, "scale_grad_by_freq": True}
    pooled = embedding_bag(nothing, table, nothing.new_zeros(bags), **options)
    plain = embedding(nothing, table, **options)
    assert pooled.tolist() == [[0, 0]] * bags and plain.shape == (0, 2)
    (pooled.sum() + plain.sum()).backward()
    assert table.grad.to_dense().tolist() == [[0, 0]] * 3


def test_nested_inputs(pytorch):
    table = torch.randn(ROWS, 4, device=pytorch.device)
    values = torch.tensor([3, 1, 4, 1, 5], device=pytorch.device)
    offsets = torch.tensor([0, 2, 5], device=pytorch.device)
    nested = torch.nested.nested_tensor_from_jagged(values, offsets)
    assert_close(embedding_bag(nested, table), functional.embedding_bag(nested, table))
    assert_close(embedding(nested, table).values(), table[values])


def test_function_transforms(pytorch):
    table = torch.randn(ROWS, 4, device=pytorch.device)
    indices = torch.randint(ROWS, (5, 3), device=pytorch.device)

    def per_sample(lookup):
        gradient = torch.func.grad(lambda table, own: lookup(own, table).square().sum())
        return torch.func.vmap(gradient, in_dims=(None, 0))(table, indices)

    assert_close(per_sample(embedding), per_sample(functional.embedding))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        out = embedding(indices, forward_ad.make_dual(table, 2 * table))
        assert_close(forward_ad.unpack_dual(out).tangent, 2 * table[indices])


@pytest.mark.parametrize("bad", [6, -1])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_bad_index_is_an_error_and_becomes_no_other_row(pytorch, bad, max_norm):
    table = torch.ones(6, 4, device=pytorch.device)
    indices = torch.tensor([[2, bad]], device=pytorch.device)
    for lookup in (embedding, embedding_bag):
        with pytest.raises(IndexError, match=str(bad)):
            lookup(indices, table, max_norm=max_norm)
            cuembed.synchronize()
    assert table[[0, 1, 3, 4, 5]].eq(1).all()


@pytest.mark.parametrize("offsets, is_closed", [([1, 2], False), ([0, 4], False), ([1, 3], True)])
def test_bad_offsets(pytorch, offsets, is_closed):
    table = torch.ones(6, 4, device=pytorch.device)
    indices, offsets = (torch.tensor(x, device=pytorch.device) for x in ([0, 1, 2], offsets))
    with pytest.raises(ValueError, match="offset"):
        embedding_bag(indices, table, offsets, include_last_offset=is_closed)
        cuembed.synchronize()


FIXED = torch.zeros(2, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"mode": "concat"}, ValueError, "mode is 'concat'"),
        ({"mode": "max", "sparse": True}, ValueError, "sparse"),
        ({"mode": "max", "scale_grad_by_freq": True}, ValueError, "scale_grad_by_freq"),
        ({"mode": "max", "per_sample_weights": torch.ones(2, 2)}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": torch.ones(4)}, ValueError, r"shape \(4,\)"),
        ({"offsets": FIXED[0]}, ValueError, "no offsets"),
        ({"input": FIXED[0]}, ValueError, "and no offsets"),
        ({"input": FIXED[None]}, ValueError, r"\(1, 2, 2\)"),
        ({"input": [[0]]}, TypeError, "input has type list"),
        ({"input": FIXED.float()}, TypeError, "integers"),
        ({"input": FIXED.float(), "max_norm": 1.0}, TypeError, "integers"),
        ({"padding_idx": 3}, ValueError, "padding_idx is 3"),
        ({"padding_idx": -4}, ValueError, "padding_idx is -4"),
        ({"weight": torch.ones(3)}, ValueError, "two axes"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        embedding_bag(**{"input": FIXED, "weight": torch.ones(3, 4)} | changes)
