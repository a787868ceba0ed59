"""A small lookup reads PyTorch's offsets as they are, and takes one launch."""

import pytest
import torch
from support.pytorch.torch_models import bags
from torch.testing import assert_close

import cuembed
from cuembed import _core
from cuembed.torch import Embedding, EmbeddingBag, embedding_bag


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("count, nnz", [(1, 0), (1, 5), (7, 3), (64, 2560), (3000, 70_000)])
def test_the_last_offset_is_not_read(pytorch, mode, count, nnz):
    table = torch.randn(300, 24, device=pytorch.device, requires_grad=True)
    ids, closed = bags(pytorch.device, 0, count, nnz, len(table))
    starts = closed.clone().index_fill_(0, pytorch.put([count]), -7)[:-1]
    weights = torch.rand_like(ids, dtype=torch.float32).requires_grad_() if mode != "max" else None
    results = []
    for offsets in (closed, starts):
        out = embedding_bag(
            ids,
            table,
            offsets,
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=offsets is closed,
        )
        inputs = [table] if weights is None else [table, weights]
        results.append((out, torch.autograd.grad(out.sin().sum(), inputs)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("starts", [[1, 2], [0, 4], [0, 2, 1], [0, -1]], ids=str)
def test_a_bad_start_is_reported(pytorch, starts):
    bag = EmbeddingBag(5, 2, device=pytorch.device)
    with pytest.raises(ValueError, match="offset"):
        bag(pytorch.put([0, 1, 2]), pytorch.put(starts))
        cuembed.synchronize()


def forward_and_fault(table, ids, offsets, mode):
    out = cuembed.forward(table, ids, offsets, mode=mode, nan_if_bad=True)
    try:
        cuembed.synchronize()
    except (IndexError, ValueError) as error:
        return out, type(error)
    return out, None


@pytest.mark.parametrize("fault", [None, IndexError, ValueError])
@pytest.mark.parametrize("count, nnz", [(1, 30_000), (64, 2560), (2048, 40_000), (20_000, 100)])
@pytest.mark.parametrize("width, dtype", [(3, "float32"), (64, "float32"), (650, "float16")])
def test_one_launch_gives_the_bits_of_several(torch_gpu, fault, count, nnz, width, dtype):
    table = torch.randn(1000, width, device="cuda", dtype=getattr(torch, dtype))
    ids, offsets = bags("cuda", 0, count, nnz, len(table))
    if fault:
        (ids if fault is IndexError else offsets)[count // 2 % nnz] = -5
    knobs = _core.tuning_for(90)
    for mode in ("sum", "mean"):
        out, reported = forward_and_fault(table, ids, offsets, mode)
        _core.use_tuning(knobs | {"one_launch_items": 1})
        try:
            expected, _ = forward_and_fault(table, ids, offsets, mode)
        finally:
            _core.use_tuning(knobs)
        assert reported is fault and bool(out.isnan().any()) == bool(fault)
        assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_serving_takes_one_launch(torch_gpu, kind):
    module, (ids, offsets) = kind(1000, 64, device="cuda").eval(), bags("cuda", 0, 64, 2560, 1000)
    inputs = (ids,) if kind is Embedding else (ids, offsets[:-1])
    with torch.inference_mode():
        module(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            module(*inputs)
            torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(on_gpu) == 1
