"""What `save` and `load` refuse, before they change anything."""

import json

import numpy as np
import pytest
import safetensors.numpy
from support.ops.batches import counting_table
from support.ops.checks import assert_matches

import cuembed


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    cuembed.save(path, {"a": counting_table(), "b": -counting_table()})
    return path


def assert_refused(target, path, message, tables=None):
    tables = tables or {"a": target.nans((6, 4)), "b": target.nans((6, 4))}
    with pytest.raises(ValueError, match=f"^load: .*model.safetensors: .*{message}"):
        cuembed.load(path, tables)
    assert all(np.isnan(target.get(table)).all() for table in tables.values())


def test_a_file_cut_at_any_length(backend, path):
    whole = path.read_bytes()
    tables = {"a": backend.nans((6, 4)), "b": backend.nans((6, 4))}
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(backend, path, f"truncated: it has {length} bytes", tables)


def test_a_damaged_byte_anywhere_never_gives_other_values(path):
    whole = path.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        tables = {"a": np.zeros((6, 4), np.float32), "b": np.zeros((6, 4), np.float32)}
        try:
            cuembed.load(path, tables)
        except ValueError as error:
            assert path.name in str(error)
            assert not tables["a"].any() and not tables["b"].any()
        else:
            assert_matches(tables["a"], counting_table())
            assert_matches(tables["b"], -counting_table())


def test_damage_in_the_last_table_spares_the_first(mutable, path):
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert_refused(mutable, path, "'b' is damaged")


@pytest.mark.parametrize("start", [b"PK\3\4", b"\x93NUMPY", b"\xff" * 8, b"\0" * 8])
def test_a_file_of_another_kind(backend, path, start):
    path.write_bytes(start + bytes(500))
    assert_refused(backend, path, "not safetensors")


def test_bytes_after_the_last_table(backend, path):
    path.write_bytes(path.read_bytes() + b"\n")
    assert_refused(backend, path, "damaged")


@pytest.mark.parametrize(
    "b",
    [
        {"data_offsets": [0, 96]},
        {"data_offsets": [92, 188]},
        {"data_offsets": [192, 96]},
        {"data_offsets": [96.0, 192.0]},
        {"data_offsets": [96]},
        {"data_offsets": "96"},
        {"shape": [6, 5]},
        {"shape": [-6, -4]},
        {"shape": None},
        {"dtype": "F16"},
        {"dtype": ["F32"]},
    ],
    ids=str,
)
def test_a_header_that_the_safetensors_library_refuses(backend, path, b):
    def write(changes):
        a = {"dtype": "F32", "shape": [6, 4], "data_offsets": [0, 96]}
        text = json.dumps({"a": a, "b": a | {"data_offsets": [96, 192]} | changes}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(192))

    write({})
    cuembed.load(path, safetensors.numpy.load_file(path))
    write(b)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(path, "numpy")
    assert_refused(backend, path, "damaged")


@pytest.mark.parametrize("version", ["3", "10", "1.1"])
def test_a_newer_version(backend, path, version):
    metadata = {"cuembed.format_version": version}
    safetensors.numpy.save_file({"laid out otherwise": counting_table()}, path, metadata)
    assert_refused(backend, path, f"format version {version},")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((7, 4), "float32"), ((4, 6), "float32"), ((6, 4), "float64"), ((6, 8), "bfloat16")],
)
def test_another_shape_or_type(mutable, path, shape, dtype):
    tables = {"a": mutable.nans((6, 4)), "b": mutable.nans(shape, dtype)}
    message = rf"'b' is float32 of shape \(6, 4\) .* {dtype} of shape \({shape[0]}, {shape[1]}\)"
    assert_refused(mutable, path, message, tables)


@pytest.mark.parametrize(("dtype", "named"), [("float16", "float16"), ("int16", "I16")])
def test_another_type_of_the_same_size(backend, path, dtype, named):
    safetensors.numpy.save_file({"a": np.ones((6, 4), dtype)}, path)
    assert_refused(backend, path, f"'a' is {named} ", {"a": backend.nans((6, 4), "bfloat16")})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("abc", "it lacks 'c'$"),
        ("ac", "it lacks 'c', and it has 'b'$"),
        ("abcdefghijkl", "'j' and 2 more$"),
    ],
)
def test_other_names(backend, path, names, message):
    assert_refused(backend, path, message, {name: backend.nans((6, 4)) for name in names})


def test_a_read_only_table(path):
    tables = {"a": np.zeros((6, 4), np.float32), "b": np.zeros((6, 4), np.float32)}
    tables["b"].flags.writeable = False
    with pytest.raises(ValueError, match="load: table 'b' is read-only"):
        cuembed.load(path, tables)
    assert not tables["a"].any()


def test_a_broadcast_table(mutable, path):
    first, rows = mutable.nans((6, 4)), mutable.xp.broadcast_to(mutable.nans((1, 4)), (6, 4))
    with pytest.raises(ValueError, match="load: table 'b' is read-only"):
        cuembed.load(path, {"a": first, "b": rows})
    assert np.isnan(mutable.get(first)).all()


def test_a_jax_table(jax_target, path):
    first = np.zeros((6, 4), np.float32)
    with pytest.raises(ValueError, match=r"load: table 'b' is read-only.*JAX"):
        cuembed.load(path, {"a": first, "b": jax_target.nans((6, 4))})
    assert not first.any()


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
@pytest.mark.parametrize(
    ("tables", "error", "message"),
    [
        (None, TypeError, "NoneType"),
        ([[1.0, 2.0]], TypeError, "'0'.* list"),
        (np.ones((2, 2), np.int32), TypeError, "has type int32"),
        (np.ones((2, 2), ">f4"), TypeError, "has type >f4"),
        (np.ma.ones((2, 2)), TypeError, "masked"),
        (np.ones(3), ValueError, r"has shape \(3,\)"),
        (np.ones((3, 0)), ValueError, r"has shape \(3, 0\)"),
        ({}, ValueError, "empty"),
        ({1: np.ones((2, 2))}, TypeError, "named 1, expected a string"),
        ({"__metadata__": np.ones((2, 2))}, ValueError, "cannot be named"),
        ({"__optimizer__.step": np.ones((2, 2))}, ValueError, "cannot be named"),
    ],
)
def test_bad_tables(path, call, tables, error, message):
    before = path.read_bytes()
    with pytest.raises(error, match=f"^{call.__name__}: .*{message}"):
        call(path, tables)
    assert path.read_bytes() == before


def test_tensors_with_no_dense_memory(pytorch, path):
    for table in (pytorch.nans((6, 4)).to_sparse(), pytorch.nans((6, 4)).to("meta")):
        with pytest.raises(ValueError, match="load: table 'b': expected a dense tensor"):
            cuembed.load(path, {"a": counting_table(), "b": table})


def test_an_optimizer_of_pytorch(pytorch, path):
    table = pytorch.nans((6, 4))
    # Its constructor would import the compiler, which takes seconds.
    optimizer = object.__new__(pytorch.xp.optim.SGD)
    with pytest.raises(TypeError, match=r"optimizer has type torch.*expected one from cuembed"):
        cuembed.save(path, table, optimizer)


def test_swapped_arguments(path):
    with pytest.raises(TypeError, match="save: path has type ndarray"):
        cuembed.save(counting_table(), path)


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
def test_a_pending_error_is_raised_in_place_of_the_call(gpu, path, call):
    before, tables = path.read_bytes(), {"a": gpu.nans((6, 4)), "b": gpu.nans((6, 4))}
    indices = gpu.put([[1, 6]])
    gpu.wait()
    cuembed.forward(tables["a"], indices, mode="sum", stream=(stream := gpu.new_stream()))
    with pytest.raises(IndexError, match=f"index 6 .* earlier call.* {call.__name__} did not run"):
        call(path, tables)
    cuembed.synchronize(stream)
    assert path.read_bytes() == before and np.isnan(gpu.get(tables["a"])).all()


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
def test_a_capture_is_left_unbroken(gpu, path, call):
    tables = {"a": gpu.put(counting_table()), "b": gpu.put(counting_table())}
    tables["a"] += 1

    def work():
        tables["a"] += 1
        with pytest.raises(RuntimeError, match=f"{call.__name__}: cannot wait"):
            call(path, tables)

    _, replay = gpu.capture(gpu.new_stream(), work)
    replay()
    gpu.wait()
    assert_matches(gpu.get(tables["a"]), counting_table() + 2)
