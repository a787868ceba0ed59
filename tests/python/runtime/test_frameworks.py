"""What is particular to PyTorch, to JAX and to other DLPack producers."""

import gc
import sys
from unittest import mock

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows
from support.targets import load, type_name

import cuembed
from cuembed import _core
from cuembed._frameworks import FRAMEWORKS


@pytest.mark.parametrize("name", ["table", "weights", "out"])
def test_a_tensor_that_requires_grad(pytorch, name):
    tensors = {
        "table": pytorch.put(counting_table()),
        "weights": pytorch.put([[1, 1]], "float32"),
        "out": pytorch.nans((1, 4)),
    }
    tensors[name] = pytorch.xp.nn.Parameter(tensors[name])
    with pytest.raises(ValueError, match=rf"{name}: .* requires grad.* cuembed\.torch"):
        cuembed.forward(**tensors, indices=[[1, 4]], mode="sum")
    with pytorch.xp.no_grad():
        out = cuembed.forward(**tensors, indices=[[1, 4]], mode="sum")
    assert_rows(pytorch, out.detach(), [7])


def test_writes_bump_the_version_counter(pytorch):
    table, out = pytorch.put(counting_table()), pytorch.nans((3, 4))
    _, t = cuembed.forward(table, [[1]], mode="sum", out=out[:1], return_transpose=True)
    assert (table._version, out._version) == (0, 1)
    cuembed.backward(out[:1], t, out=table, accumulate=True)
    assert (table._version, out._version) == (1, 1)


def test_inference_mode(pytorch):
    with pytorch.xp.inference_mode():
        out = pytorch.nans((1, 4))
        cuembed.forward(pytorch.put(counting_table()), [[1, 4]], mode="sum", out=out)
    assert_rows(pytorch, out, [7])


def test_a_lazily_negated_view_keeps_its_sign(pytorch):
    table, negate = pytorch.put(counting_table()), pytorch.xp._neg_view
    weights = negate(pytorch.put([[1, 1]], "float32"))
    assert_rows(pytorch, cuembed.forward(table, [[1, 4]], weights=weights, mode="sum"), [-7])
    assert_rows(pytorch, cuembed.forward(table, negate(pytorch.put([[-1, -4]])), mode="sum"), [7])
    with pytest.raises(ValueError, match=r"table .* resolve_neg"):
        cuembed.forward(negate(table), [[1, 4]], mode="sum")


def test_pytorch_from_before_the_exchange_api(pytorch):
    class Tensor(pytorch.xp.Tensor):
        __dlpack_c_exchange_api__ = None

    table = pytorch.put(counting_table()).as_subclass(Tensor).requires_grad_()
    indices = pytorch.put([[1, 4]], "int16").as_subclass(Tensor)
    with pytorch.xp.no_grad():
        out = cuembed.forward(table, indices, mode="sum")
    assert_rows(pytorch, out.as_subclass(pytorch.xp.Tensor), [7])


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (2, 3, 2, 2)])
def test_results_are_ordinary_tensors(pytorch, shape):
    table, indices = pytorch.put(counting_table()), pytorch.put(np.ones(shape, np.int64))
    out, expected = cuembed.forward(table, indices, mode="concat"), table[indices]
    assert type(out) is type(table)
    assert (out.device, out.stride()) == (table.device, table.new_empty(expected.shape).stride())
    assert pytorch.xp.equal(out, expected)
    assert out.resize_(1000).untyped_storage().nbytes() == 4000


def test_plain_tensors_run_no_python_of_the_adapter(pytorch):
    if not hasattr(pytorch.xp.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this PyTorch has no DLPack exchange API")
    table, indices = pytorch.put(counting_table()), pytorch.put([[1, 4]])
    adapter = FRAMEWORKS.adapter_of(table)
    with mock.patch.multiple(adapter, prepare=None, empty=None):
        out = cuembed.forward(table, indices, mode="sum")
    assert_rows(pytorch, out, [7])


def test_a_subclass_of_tensor_gets_its_own_results(pytorch):
    class Tensor(pytorch.xp.Tensor):
        pass

    table = pytorch.put(counting_table()).as_subclass(Tensor)
    assert type(cuembed.forward(table, [[1, 4]], mode="sum")) is Tensor


def test_float8_weights(pytorch):
    weights = pytorch.put([[2, 1]], "float32").to(pytorch.xp.float8_e4m3fn)
    out = cuembed.forward(pytorch.put(counting_table()), [[1, 4]], weights=weights, mode="sum")
    assert_rows(pytorch, out, [9])


@pytest.mark.parametrize("name", ["table", "indices"])
@pytest.mark.parametrize("kind", ["sparse", "meta"])
def test_tensors_without_plain_memory(pytorch, kind, name):
    tensors = {"table": pytorch.put(counting_table()), "indices": pytorch.put([[1]])}
    tensors[name] = tensors[name].to_sparse() if kind == "sparse" else tensors[name].to("meta")
    with pytest.raises((TypeError, ValueError), match=f"forward: {name}"):
        cuembed.forward(**tensors, mode="sum")


def test_pinned_memory_is_on_the_cpu(torch_gpu):
    table = torch_gpu.xp.from_numpy(counting_table()).pin_memory()
    assert_rows(load("torch-cpu"), cuembed.forward(table, [[1, 4]], mode="sum"), [7])


def test_jax_arrays_are_never_written(jax_target):
    table = jax_target.put(counting_table())
    with pytest.raises(ValueError, match=r"out is read-only.*JAX"):
        cuembed.forward(table, [[1]], mode="sum", out=jax_target.nans((1, 4)))


def test_jax_results_share_no_memory(jax_target):
    table = jax_target.put(counting_table())
    outs = [cuembed.forward(table, [[row]], mode="sum") for row in range(6)]
    for row, out in enumerate(outs):
        assert_rows(jax_target, out, [row + 1])


def test_jax_without_64_bit_types_truncates_nothing(jax_target):
    with pytest.raises(TypeError, match="jax_enable_x64"):
        cuembed.forward(jax_target.put(counting_table()), [[1]], mode="sum", out_dtype="float64")
    t = cuembed.transpose(jax_target.put([[1]]), num_rows=2**32 - 2, mode="sum")
    with pytest.raises(ValueError, match="rows is int32"):
        t.to_coo()


def test_jax_with_64_bit_types(jax_target, x64):
    t = cuembed.transpose(jax_target.put([[2**31 + 1]]), num_rows=2**32 - 2, mode="sum")
    grad = cuembed.backward(jax_target.put(np.ones((1, 4))), t, compressed=True)
    assert jax_target.get(grad.rows).tolist() == [2**31 + 1]
    assert type_name(grad.values) == "float64"


def test_a_jax_tracer(jax_target):
    look_up = jax_target.jax.jit(lambda table: cuembed.forward(table, [[1]], mode="sum"))
    with pytest.raises(TypeError, match="table: got a JAX tracer"):
        look_up(jax_target.put(counting_table()))


def test_results_come_in_the_framework_of_the_table_or_the_gradient(framework):
    pytest.importorskip("torch")
    other = load("torch-cuda" if framework.on_gpu else "torch-cpu")
    table, indices = framework.put(counting_table()), other.put([[1, 4]], "int16")
    out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
    assert_rows(framework, out, [7])
    assert_rows(other, cuembed.backward(other.put(np.ones((1, 4))), t), [0, 1, 0, 0, 1, 0])
    out = cuembed.forward(other.put(counting_table()), framework.put([[1, 4]]), mode="sum")
    assert_rows(other, out, [7])


class Producer:
    """An array with nothing but the protocol."""

    def __init__(self, array, device=None):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device or self._array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class CopyingProducer(Producer):
    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options, copy=True)


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_any_producer(backend, wrap):
    table, out = wrap(backend.put(counting_table())), backend.nans((1, 4))
    indices = wrap(backend.put([1, 0, 4], "int16")[::2])
    assert_rows(backend, cuembed.forward(table, indices, [0, 2], mode="sum"), [7])
    cuembed.forward(table, wrap(backend.put([[1, 4]])), mode="sum", out=wrap(out))
    assert_rows(backend, out, [7])


def test_an_array_api_library_gets_its_own_arrays():
    xp = pytest.importorskip("array_api_strict")
    table = xp.asarray(counting_table())
    out, t = cuembed.forward(table, [[1, 4]], mode="sum", return_transpose=True)
    grad = cuembed.backward(out, t, compressed=True, capacity=3)
    dense = (grad + grad * 2).to_dense()
    assert type(out) is type(dense) is type(grad.norm()) is type(table)
    assert_rows(load("numpy"), np.from_dlpack(dense), [0, 21, 0, 0, 21, 0])


def test_an_output_that_is_exported_as_a_copy():
    with pytest.raises(ValueError, match="out was exported as a copy"):
        cuembed.forward(counting_table(), [[1]], mode="sum", out=CopyingProducer(np.ones((1, 4))))


@pytest.mark.parametrize(("kind", "message"), [(10, "ROCm"), (8, "DLPack type 8")])
def test_other_devices(kind, message):
    with pytest.raises(ValueError, match=f"table is on .*{message}"):
        cuembed.forward(Producer(counting_table(), (kind, 0)), [[1]], mode="sum")


@pytest.mark.skipif(bool(_core.cuda_version), reason="this build has the CUDA back end")
def test_a_cpu_only_build_says_how_to_get_the_other():
    with pytest.raises(ValueError, match=r"table is on a GPU.*CPU-only.*CUEMBED_CUDA=ON pip"):
        cuembed.forward(Producer(counting_table(), (2, 0)), [[1]], mode="sum")


def test_calls_keep_no_reference():
    table, indices = counting_table(), np.array([[1, 4]])
    before = sys.getrefcount(table), sys.getrefcount(indices)
    out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
    with pytest.raises(ValueError, match="weights"):
        cuembed.forward(table, indices, mode="sum", weights=table)
    gc.collect()
    assert (sys.getrefcount(table), sys.getrefcount(indices)) == before
    assert_rows(load("numpy"), cuembed.backward(out, t), [0, 7, 0, 0, 7, 0])


def test_scratch_goes_back_to_pytorch(torch_gpu):
    memory = torch_gpu.xp.cuda
    indices = torch_gpu.put(np.arange(100_000).reshape(-1, 10))
    gc.collect()
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    t = cuembed.transpose(indices, num_rows=100_000, mode="sum")
    assert memory.max_memory_allocated() > memory.memory_allocated() > before
    del t
    assert memory.memory_allocated() <= before
