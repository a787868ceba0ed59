"""DLPack producers whose arrays are immutable, or which refuse to be given a stream."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows
from support.targets import load

import cuembed


class Streamless:
    """Like a TensorFlow tensor, it refuses every stream, and orders none."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream is not None:
            raise RuntimeError("no stream, please")
        return self.export()

    def export(self):
        return self._array.__dlpack__(stream=None if isinstance(self._array, np.ndarray) else -1)


class WithoutArguments(Streamless):
    def __dlpack__(self):
        return self.export()


@pytest.fixture(params=[Streamless, WithoutArguments])
def wrap(request):
    return request.param


def test_a_producer_that_takes_no_stream(backend, wrap):
    table, out = wrap(backend.put(counting_table())), backend.nans((1, 4))
    assert_rows(backend, cuembed.forward(table, [[1, 4]], mode="sum"), [7])
    cuembed.forward(table, wrap(backend.put([[1, 4]], "int16")), mode="sum", out=wrap(out))
    assert_rows(backend, out, [7])


@pytest.mark.parametrize("index_type", ["int64", "int16"])
def test_its_pending_work_comes_first(gpu, wrap, index_type):
    """The narrow indices are converted by another framework, which must wait too."""
    table, own_stream = gpu.put(counting_table()), gpu.new_stream()
    # The first use of a kernel or an allocator may wait, and hide a fault.
    for row in (1, 2, 3):
        indices, late = gpu.put([[0]], index_type), gpu.put([[row]], index_type)
        gpu.wait()
        with gpu.use(own_stream):
            gpu.spin()
            indices[...] = late
        assert_rows(gpu, cuembed.forward(table, wrap(indices), mode="sum"), [row + 1])


def test_its_later_work_finds_the_call_done(gpu, wrap):
    table, indices = gpu.put(counting_table()), gpu.put(np.ones((4_000_000, 8), np.int32))
    own_stream = gpu.new_stream()
    for _ in range(2):
        out = gpu.nans((len(indices), 4))
        cuembed.forward(table, indices, mode="sum", out=wrap(out))
        with gpu.use(own_stream):
            assert_rows(gpu, out[-1:], [16])


def test_a_refusal_for_another_reason_is_passed_on(backend):
    class Unwilling(Streamless):
        def export(self):
            raise BufferError("it is being edited")

    with pytest.raises(ValueError, match=r"table cannot be shared.*it is being edited"):
        cuembed.forward(Unwilling(backend.put(counting_table())), [[1]], mode="sum")


def test_read_only_results_of_an_unknown_framework_are_not_written():
    class Frozen(Streamless):
        device, float32 = "cpu", np.float32

        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

        def __array_namespace__(self):
            return self

        def empty(self, shape, dtype, device):
            return Frozen(np.broadcast_to(dtype(0), shape))

    with pytest.raises(ValueError, match="does not let its new arrays be written"):
        cuembed.forward(Frozen(counting_table()), [[1]], mode="sum")


def assert_never_written(put, name):
    array, ones = put(counting_table()), put(np.ones((6, 4), np.float32))
    indices = put(np.arange(6, dtype=np.int32)[:, None])
    out, t = cuembed.forward(ones, indices, mode="sum", return_transpose=True)
    for write in (
        lambda: cuembed.forward(ones, indices, mode="sum", out=array),
        lambda: cuembed.backward(out, t, out=array, accumulate=True),
        lambda: cuembed.optim.SGD(array, 1).step(out, t),
        lambda: cuembed.group_index_add([array], [put(np.arange(6, dtype=np.int32))], [ones]),
    ):
        with pytest.raises(ValueError, match=f"read-only, as every {name} array is immutable"):
            write()
    assert np.array_equal(np.asarray(array), counting_table())


def test_no_call_writes_a_jax_array(jax_target):
    assert_never_written(jax_target.put, "JAX")


def test_a_jax_result_is_as_immutable_as_any_other(jax_target):
    table = jax_target.put(counting_table())
    result = cuembed.forward(table, [[1]], mode="sum")
    with pytest.raises(ValueError, match="every JAX array is immutable"):
        cuembed.forward(table, [[4]], mode="sum", out=result)
    assert_rows(jax_target, result, [2])


@pytest.fixture
def tf():
    module = pytest.importorskip("tensorflow")
    with module.device("CPU"):
        yield module


@pytest.mark.parametrize("index_type", ["int64", "int32", "int16"])
def test_tensorflow_tensors(tf, index_type):
    table, indices = tf.constant(counting_table()), tf.constant([[1, 4]], index_type)
    out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
    assert_rows(load("numpy"), out, [7])
    assert_rows(load("numpy"), cuembed.backward(tf.constant(out), t), [0, 7, 0, 0, 7, 0])


def test_tensorflow_refuses_a_stream_as_its_stand_in_here_does(tf):
    for array in (tf.constant([1.0]), Streamless(np.ones(1))):
        with pytest.raises(RuntimeError, match="stream"):
            array.__dlpack__(stream=1)


def test_a_tensorflow_tensor_is_saved_but_not_loaded_into(monkeypatch, tmp_path):
    class Tensor(Streamless):
        pass

    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(Tensor=Tensor))
    path, loaded = tmp_path / "table.safetensors", np.zeros_like(counting_table())
    cuembed.save(path, Tensor(counting_table()))
    with pytest.raises(ValueError, match="read-only: every TensorFlow array is immutable"):
        cuembed.load(path, Tensor(loaded))
    assert not loaded.any()
    cuembed.load(path, loaded)
    assert np.array_equal(loaded, counting_table())


def test_no_call_writes_a_tensorflow_tensor(tf):
    assert_never_written(tf.constant, "TensorFlow")
