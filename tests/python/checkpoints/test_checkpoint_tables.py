"""Tables go to a file and come back with the same bits."""

import signal

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.ops.batches import counting_table, seeded
from support.ops.checks import assert_matches, assert_rows
from support.runtime.programs import run_python
from support.targets import FLOATS, numpy_type

import cuembed
from cuembed._checkpoint import arrays

BFLOAT16_WITHOUT_ML_DTYPES = """
import sys
sys.modules["ml_dtypes"] = None
import torch, cuembed
table = torch.zeros(2, 3, dtype=torch.bfloat16)
cuembed.save(sys.argv[1], table + 1.5)
cuembed.load(sys.argv[1], table)
print(table.sum().item())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 256)


def stored(path):
    return safetensors.numpy.load_file(path)


def any_bits(shape, dtype):
    """NaNs with payloads, subnormals and all."""
    element = numpy_type(dtype)
    noise = seeded(shape, dtype).bytes(shape[0] * shape[1] * element.itemsize)
    return np.frombuffer(noise, element).reshape(shape).copy()


# No rows, one element, many rows to a block, and many blocks to a row.
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (301, 7), (3, 301)], ids=str)
def test_the_safetensors_library_reads_what_is_saved(framework, path, shape):
    tables = {dtype: any_bits(shape, dtype) for dtype in framework.floats}
    cuembed.save(path, {name: framework.upload(table) for name, table in tables.items()})
    found = stored(path)
    assert found.keys() == tables.keys()
    for name, table in tables.items():
        assert (found[name].dtype, found[name].shape) == (table.dtype, shape)
        assert found[name].tobytes() == table.tobytes()


@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (301, 7), (3, 301)], ids=str)
def test_what_the_safetensors_library_wrote_is_loaded(mutable, path, shape):
    tables = {dtype: any_bits(shape, dtype) for dtype in FLOATS}
    safetensors.numpy.save_file(tables, path, metadata={"format": "np"})
    targets = {dtype: mutable.nans(shape, dtype) for dtype in FLOATS}
    cuembed.load(path, targets)
    cuembed.save(path, targets)
    for name, table in stored(path).items():
        assert table.tobytes() == tables[name].tobytes()


def test_the_version_is_stored(path):
    cuembed.save(path, counting_table())
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["cuembed.format_version"] == "1"


def test_every_array_is_aligned_in_the_file(path):
    cuembed.save(path, {"a": np.ones((1, 3), np.float16), "b": np.full((1, 1), np.pi)})
    assert path.read_bytes().index(np.float64(np.pi).tobytes()) % 8 == 0


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b: a, ["table"]),
        (lambda a, b: [a, b], ["0", "1"]),
        (lambda a, b: (a, b), ["0", "1"]),
        (lambda a, b: {"user": a, 'é "/\n': b}, ["user", 'é "/\n']),
        (lambda a, b: cuembed.TableSet([a, b], mode="sum"), ["0", "1"]),
        (lambda a, b: cuembed.TableSet({"x": a, "y": b}, mode="sum"), ["x", "y"]),
    ],
    ids=["one", "list", "tuple", "dict", "set-of-list", "set-of-dict"],
)
def test_each_way_to_give_tables(mutable, path, wrap, names):
    values = [counting_table(), -counting_table(3, 9)]
    cuembed.save(path, wrap(*map(mutable.put, values)))
    assert sorted(stored(path)) == sorted(names)
    targets = [mutable.nans(table.shape) for table in values]
    cuembed.load(path, wrap(*targets))
    for name, target, table in zip(names, targets, values, strict=False):
        assert_matches(stored(path)[name], table)
        assert_matches(mutable.get(target), table)


def test_names_are_matched_in_any_order(path):
    cuembed.save(path, {"a": np.ones((2, 2)), "b": np.full((2, 2), 2.0)})
    targets = {"b": np.zeros((2, 2)), "a": np.zeros((2, 2))}
    cuembed.load(path, targets)
    assert (targets["a"] == 1).all() and (targets["b"] == 2).all()


def test_a_list_of_more_than_ten_keeps_its_order(path):
    cuembed.save(path, [np.full((1, 1), float(i)) for i in range(300)])
    targets = np.zeros((300, 1, 1))
    cuembed.load(path, list(targets))
    assert_matches(targets.ravel(), np.arange(300))


def test_a_set_looks_up_what_was_loaded(mutable, path):
    cuembed.save(path, [counting_table()])
    tables = cuembed.TableSet([mutable.nans((6, 4))], mode="sum")
    cuembed.load(path, tables)
    assert_rows(mutable, tables.forward([1, 4], [0, 2]), [7])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, 1:5], lambda a: a[::3], lambda a: a[7:, 2:3], lambda a: a.T],
    ids=["columns", "every-third-row", "one-column", "transposed"],
)
def test_a_view_is_saved_and_loaded_where_it_lies(mutable, path, view, dtype):
    values = seeded(dtype).integers(-99, 99, (90, 7))
    cuembed.save(path, view(mutable.put(values, dtype)))
    assert_matches(stored(path)["table"].astype(float), view(values))
    whole, expected = mutable.nans(values.shape, dtype), np.full(values.shape, np.nan)
    cuembed.load(path, view(whole))
    view(expected)[...] = view(values)
    assert_matches(mutable.get(whole), expected)


def test_memory_mapped_tables(tmp_path, path):
    values = counting_table(5, 90)
    values.tofile(tmp_path / "source")
    cuembed.save(path, np.memmap(tmp_path / "source", np.float32, "r", shape=values.shape))
    cuembed.load(path, np.memmap(tmp_path / "target", np.float32, "w+", shape=values.shape))
    assert (tmp_path / "target").read_bytes() == values.tobytes()


def test_a_table_that_maps_a_checkpoint_is_saved_over_it(path):
    values = counting_table(5, 90)
    cuembed.save(path, values)
    mapped = np.memmap(path, np.float32, "r", path.stat().st_size - values.nbytes, values.shape)
    cuembed.save(path, {"renamed": mapped})
    assert_matches(stored(path)["renamed"], values)


def test_another_dlpack_producer(path):
    array_api_strict = pytest.importorskip("array_api_strict")
    cuembed.save(path, array_api_strict.asarray(counting_table()))
    target = array_api_strict.zeros((6, 4), dtype=array_api_strict.float32)
    cuembed.load(path, target)
    assert_matches(np.from_dlpack(target), counting_table())


def test_a_parameter_is_loaded_in_place_and_autograd_notices(pytorch, path):
    torch = pytorch.xp
    cuembed.save(path, torch.nn.Parameter(pytorch.put(counting_table())))
    parameter = torch.nn.Parameter(pytorch.zeros((6, 4), "float32"))
    address, loss = parameter.data_ptr(), (parameter * parameter).sum()
    cuembed.load(path, parameter)
    assert parameter.is_leaf and parameter.requires_grad and parameter.data_ptr() == address
    assert_matches(pytorch.get(parameter.detach()), counting_table())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_from_inference_mode(pytorch, path):
    with pytorch.xp.inference_mode():
        source, target = pytorch.put(counting_table()), pytorch.nans((6, 4))
    cuembed.save(path, source)
    cuembed.load(path, target)
    assert_matches(pytorch.get(target), counting_table())


def test_bfloat16_tensors_need_no_ml_dtypes(path):
    assert float(run_python("-c", BFLOAT16_WITHOUT_ML_DTYPES, str(path))) == 9


def test_save_waits_for_work_on_another_stream(gpu, path):
    table = gpu.put(counting_table())
    table += 1  # so that the kernel is compiled, and its launch below is prompt
    gpu.wait()
    with gpu.use(gpu.new_stream()):
        gpu.spin()
        table += 1
    cuembed.save(path, table)
    assert_matches(stored(path)["table"], counting_table() + 2)


def test_load_is_not_overtaken_by_earlier_work_on_another_stream(gpu, path):
    cuembed.save(path, counting_table())
    table = gpu.put(counting_table())
    table += 1
    gpu.wait()
    with gpu.use(gpu.new_stream()):
        gpu.spin()
        table += 1
    cuembed.load(path, table)
    gpu.wait()
    assert_matches(gpu.get(table), counting_table())


def test_some_of_a_files_tables_load_with_their_state(path):
    tables = cuembed.TableSet({name: counting_table() for name in ("a", "a.b")}, mode="sum")
    optimizer = cuembed.optim.Adagrad(tables, 1, eps=0)
    optimizer.step(np.full((1, 8), 3, np.float32), tables.transpose([[1], [2]]))
    cuembed.save(path, tables, optimizer)
    for name, row in (("a", 1), ("a.b", 2)):
        table = np.zeros((6, 4), np.float32)
        cuembed.load(path, {name: table}, own := cuembed.optim.Adagrad(table, 1))
        assert_matches(table, tables.tables[name])
        assert own.state_dict()["table.sum"][row, 0] == 9
    with pytest.raises(ValueError, match="it lacks 'c'"):
        cuembed.load(path, {"a": table, "c": counting_table()})


def test_one_table_of_another_programs_file(path):
    others = {"bias": np.ones(3, np.float32), "mask": np.ones((2, 2, 2), bool)}
    safetensors.numpy.save_file({"wte": counting_table(), **others}, path)
    cuembed.load(path, {"wte": (table := np.zeros((6, 4), np.float32))})
    assert_matches(table, counting_table())


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_an_interrupted_load_is_finished_first(mutable, path, kind, monkeypatch):
    cuembed.save(path, [counting_table(4, 100)] * 2)
    tables = [mutable.put(np.zeros((100, 4)), "float32") for _ in range(2)]
    array_class, calls = type(arrays.block_array(tables[0])), []
    write = array_class.write

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) in (3, 9):
            signal.raise_signal(signal.SIGUSR1)
        write(*arguments)

    def handler(*_):
        raise kind

    monkeypatch.setattr(array_class, "write", interrupted)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind):
            cuembed.load(path, tables)
    finally:
        signal.signal(signal.SIGUSR1, before)
    for table in tables:
        assert_matches(mutable.get(table), counting_table(4, 100))
