"""The jagged conversions of integers, and with the other end cut or padded."""

import itertools

import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import reported
from support.targets import type_name

import cuembed

WINDOWS = [
    {"keep": keep, "padding_side": side}
    for keep, side in itertools.product(["first", "last"], ["right", "left"])
]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def padded(values, offsets, length, pad, keep, padding_side):
    dense = np.full((len(offsets) - 1, length, *values.shape[1:]), pad, values.dtype)
    for row, (begin, end) in zip(dense, itertools.pairwise(offsets), strict=True):
        count = min(end - begin, length)
        kept = values[begin : begin + count] if keep == "first" else values[end - count : end]
        row[slice(count) if padding_side == "right" else slice(length - count, length)] = kept
    return dense


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("row", "length"), [((), 5), ((3,), 1), ((40,), 6), ((2,), 0)])
def test_each_window_and_its_inverse(backend, window, row, length):
    offsets = np.concatenate([[0], np.cumsum(seeded(length).integers(0, 10, 300))])
    values = seeded(row).integers(1, 2**40, (offsets[-1], *row)).astype(float)
    cuts = backend.put(offsets)
    dense = cuembed.jagged_to_dense(backend.put(values), cuts, length, pad=-1, **window)
    expected = padded(values, offsets, length, -1, **window)
    assert np.array_equal(backend.get(dense), expected)
    for ids in (None, cuembed.bag_ids(cuts)):
        back = cuembed.dense_to_jagged(dense, cuts, bag_ids=ids, **window)
        assert np.array_equal(backend.get(back), values * np.isin(values, expected))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("layout", ["flat", "rows", "transposed"])
def test_integers_keep_their_type_and_every_bit(backend, dtype, layout):
    limits, offsets = np.iinfo(dtype), [0, 1, 1, 200, 203]
    shape = 203 if layout == "flat" else (203, 3)
    values = seeded(limits.bits).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    given = backend.put(values.T).T if layout == "transposed" else backend.put(values)
    for pad in (limits.min, limits.max - 1):
        dense = cuembed.jagged_to_dense(given, offsets, 199, pad=pad, **WINDOWS[3])
        assert type_name(dense) == dtype
        expected = padded(values, offsets, 199, pad, **WINDOWS[3])
        assert np.array_equal(backend.download(dense), expected)
    back = cuembed.dense_to_jagged(dense, offsets, **WINDOWS[3])
    assert type_name(back) == dtype and np.array_equal(backend.download(back), values)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_each_framework_pads_its_ids(framework, dtype):
    dense = cuembed.jagged_to_dense(framework.put([1, 2, 3, 4], dtype), [0, 3, 4], 2, **WINDOWS[3])
    assert type_name(dense) == dtype and framework.get(dense).tolist() == [[2, 3], [0, 4]]


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [("int32", 0.5), ("int32", 2**31), ("uint8", -1), ("int8", 128), ("int64", -np.inf)],
)
def test_a_pad_that_the_integers_cannot_hold_is_refused(dtype, pad):
    with pytest.raises(ValueError, match=f"pad is {pad}, which values of type {dtype} cannot"):
        cuembed.jagged_to_dense(np.ones(1, dtype), [0, 1], 2, pad=pad)


def test_a_bad_window_is_named():
    with pytest.raises(ValueError, match="jagged_to_dense: keep is 'newest', expected 'first'"):
        cuembed.jagged_to_dense([1.0], [0, 1], 2, keep="newest")
    with pytest.raises(ValueError, match="dense_to_jagged: padding_side is True"):
        cuembed.dense_to_jagged([[1.0]], [0, 1], padding_side=True)


@pytest.mark.parametrize("offsets", [[0, 2**62, 1, 3], [0, 2, -9, 3]])
def test_bad_offsets_are_reported_from_either_end(backend, offsets):
    dense = backend.put(np.ones((3, 2)), "int64")
    with reported(ValueError, "offset"):
        cuembed.jagged_to_dense(dense[:, 0], backend.put(offsets), 2, **WINDOWS[3])
    with reported(ValueError, "offset"):
        cuembed.dense_to_jagged(dense, backend.put(offsets), total=3, **WINDOWS[3])


@pytest.mark.parametrize("window", WINDOWS[1:], ids=str)
def test_the_gradients_follow_the_window(pytorch, window):
    import cuembed.torch as ct

    torch, offsets = pytorch.xp, pytorch.put([0, 4, 4, 5, 7])
    values = pytorch.put(seeded(1).random((7, 2))).requires_grad_()
    dense = pytorch.put(seeded(2).random((4, 2, 2))).requires_grad_()

    def pad(x):
        return ct.jagged_to_dense(x, offsets, 2, pad=3, **window)

    def unpad(x):
        return ct.dense_to_jagged(x, offsets, total=7, **window)

    for function, x in ((pad, values), (unpad, dense)):
        assert torch.autograd.gradcheck(function, x)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        results = [f(x) for f in (function, compiled)]
        grads = [torch.autograd.grad((out**2).sum(), x) for out in results]
        torch.testing.assert_close((results[1], grads[1]), (results[0], grads[0]), rtol=0, atol=0)
        torch.compiler.reset()


@pytest.mark.parametrize(("dtype", "pad"), [("int64", 2**62 + 1), ("uint64", 2**64 - 3)])
def test_compiled_and_exported_ids_keep_a_large_pad(pytorch, tmp_path, dtype, pad):
    import cuembed.torch as ct

    torch = pytorch.xp

    class Newest(torch.nn.Module):
        def forward(self, ids, offsets):
            return ct.jagged_to_dense(ids, offsets, 2, pad=pad, **WINDOWS[3])

    inputs = pytorch.put([1, 2, 3, 4], dtype), pytorch.put([0, 3, 4])
    program = torch.export.export(Newest(), inputs)
    # PyTorch 2.11 cannot save any program with a uint64 input.
    if dtype != "uint64":
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    exported = program.module()
    for call in (Newest(), torch.compile(Newest(), backend="aot_eager", fullgraph=True), exported):
        assert call(*inputs).tolist() == [[2, 3], [pad, 4]]
