"""Checkpoints of tables with raw ids."""

import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.ops.batches import counting_table, seeded
from support.optim.rules import RULES
from support.tables.caches import assert_same, assert_same_state, device_of, optimizer_for, to_host
from support.targets import NumPy

import cuembed
from cuembed._checkpoint import arrays, raw_ids

VERSION_2 = Path(__file__).parents[1] / "data" / "checkpoint_v2.safetensors"
IDS = [-(2**63), -1, 0, 2**32, 2**63 - 1]
SETTINGS = {
    "growing": {},
    "admitting": {"admit_after": 2, "admission_counters": 512},
    "lru": {"max_rows": 40},
    "lfu": {"max_rows": 40, "evict": "lfu", "admit_after": 2, "admission_counters": 512},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


class Run:
    """A dynamic table and a plain one, in one set."""

    def __init__(self, target, rule="adam", dtype="float32", seed=3, **settings):
        self.target = target
        options = {"dtype": dtype, "device": device_of(target), "seed": seed} | settings
        self.table = cuembed.DynamicTable(6, **options)
        self.plain = target.put(counting_table(2), dtype)
        self.tables = cuembed.TableSet({"user": self.table, "item": self.plain}, mode="sum")
        self.optimizer = optimizer_for(rule, self.tables, seed=seed)

    def train(self, steps):
        for step in steps:
            rng = seeded(step)
            ids = np.stack([rng.zipf(1.2, (8, 3)) % 200 * -(2**33), rng.integers(0, 6, (8, 3))])
            out, t = self.tables.forward(self.target.put(ids), return_transpose=True)
            self.optimizer.step(self.target.put(rng.standard_normal(out.shape), "float32"), t)
            # This leaves gaps among the rows.
            self.table.remove(self.target.put(ids[0, 0]))
        return self

    def contents(self):
        ids = self.table.ids()
        state = sorted(self.optimizer.state_dict().items())
        found = [self.table.rows(ids), self.plain, *(array for _, array in state)]
        history = [self.table.stats()[key] for key in ("admitted", "evicted", "removed")]
        return ids.tolist(), history, [to_host(array).tobytes() for array in found]

    def save(self, path):
        cuembed.save(path, self.tables, self.optimizer)
        return self

    def load(self, path, **options):
        return cuembed.load(path, self.tables, self.optimizer, **options)


def table_with(target, ids, width=4, **options):
    table = cuembed.DynamicTable(width, device=device_of(target), **options)
    table.assign(target.put(ids, "int64"), target.put(counting_table(width, len(ids))))
    return table


def rewrite(path, **changes):
    """Without checksums, as another program would. None drops an array."""
    stored = safetensors.numpy.load_file(path) | {f"user.{k}": v for k, v in changes.items()}
    safetensors.numpy.save_file({k: v for k, v in stored.items() if v is not None}, path)


@pytest.mark.parametrize(
    ("rule", "dtype", "settings"),
    [
        *((rule, "float32", "lfu") for rule in RULES),
        *(("rowwise", dtype, own) for dtype in ("float16", "bfloat16") for own in SETTINGS),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(backend, path, rule, dtype, settings):
    def new_run(seed):
        return Run(backend, rule, dtype, seed, **SETTINGS[settings])

    unbroken = new_run(3).train(range(12)).save(path).train(range(12, 24))
    assert (unbroken.table.stats()["evicted"] > 0) == ("max_rows" in SETTINGS[settings])
    for resumed in (new_run(4), new_run(5).train(range(30, 45))):
        resumed.load(path)
        assert resumed.train(range(12, 24)).contents() == unbroken.contents()


def test_a_file_passes_between_the_devices(torch_gpu, path):
    host = Run(NumPy(), **SETTINGS["lfu"])
    gpu = Run(torch_gpu, **SETTINGS["lfu"]).train(range(12)).save(path)
    host.load(path)
    assert host.contents() == gpu.contents()
    assert host.train(range(12, 20)).contents()[:2] == gpu.train(range(12, 20)).contents()[:2]


def test_the_file_is_plain_safetensors_of_version_2(backend, path):
    cuembed.save(path, {"user": table_with(backend, IDS[::-1]), "item": counting_table()})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["cuembed.format_version"] == "2"
        assert file.get_tensor("user.ids").tolist() == IDS
        assert_same(file.get_tensor("user.rows"), counting_table(4, 5)[::-1])
    report = cuembed.load(path, {"item": np.zeros((6, 4), np.float32)}, partial=True)
    assert report.unused == ["user"]


def test_a_stored_version_2_file(backend, path):
    run = Run(backend, **SETTINGS["lfu"], seed=0)
    run.load(VERSION_2)
    stored = safetensors.numpy.load_file(VERSION_2)
    assert run.table.seed == 3
    assert_same(run.table.rows(backend.put(stored["user.ids"])), stored["user.rows"])
    assert_same(run.optimizer.state_dict()["user.exp_avg"], stored["__optimizer__.user.exp_avg"])
    run.save(path)
    np.testing.assert_equal(safetensors.numpy.load_file(path), stored)
    evicted = run.table.stats()["evicted"]
    assert run.train(range(12, 20)).table.stats()["evicted"] > evicted


def test_ids_and_rows_from_another_program_and_a_table_without_any(backend, path):
    safetensors.numpy.save_file({"t.ids": np.array([-4, 9]), "t.rows": counting_table(4, 2)}, path)
    table = table_with(backend, IDS, max_rows=8)
    cuembed.load(path, {"t": table})
    assert table.ids().tolist() == [-4, 9]
    assert_same(table.rows(backend.put([-4, 9])), counting_table(4, 2))
    cuembed.save(path, table_with(backend, []))
    cuembed.load(path, table)
    assert len(table) == 0


@pytest.mark.parametrize("block_bytes", [16, 64])
def test_rows_move_a_block_at_a_time_even_if_interrupted(backend, path, monkeypatch, block_bytes):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", block_bytes)
    read_rows, sizes = cuembed.DynamicTable._read_rows, []

    def counted(table, row_numbers):
        sizes.append(len(row_numbers))
        return read_rows(table, row_numbers)

    monkeypatch.setattr(cuembed.DynamicTable, "_read_rows", counted)
    saved, loaded = Run(backend).train(range(2)).save(path), Run(backend)
    write, calls = raw_ids.NumberedRows.write, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        write(*arguments)

    monkeypatch.setattr(raw_ids.NumberedRows, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loaded.load(path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert max(sizes) == max(block_bytes // 24, 1)
    assert loaded.contents() == saved.contents()


@pytest.mark.parametrize("rule", ["adam", "rowwise"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_load_of_rows_alone_leaves_each_id_its_state(backend, path, rule, is_given):
    def by_id():
        state = run.optimizer.state_dict()
        arrays = [to_host(state[key]).tolist() for key in state if key.startswith("user.")]
        return dict(zip(run.table.ids().tolist(), zip(*arrays, strict=True), strict=True))

    cuembed.save(path, Run(backend).train(range(3)).tables)
    run = Run(backend, rule).train(range(9, 12))
    run.table.assign(backend.put([1]), backend.put(counting_table(6, 1)))
    before = by_id()
    cuembed.load(path, run.tables, run.optimizer if is_given else None, partial=True)
    after = by_id()
    assert len(after) > len(after.keys() & before.keys()) > 1
    assert after == {own: before.get(own, before[1]) for own in after}


def test_a_partial_load(backend, path):
    saved = Run(backend, **SETTINGS["admitting"]).train(range(6))
    cuembed.save(path, saved.tables)
    run = Run(backend, admit_after=3, admission_counters=64, max_rows=100).train(range(9, 15))
    with pytest.raises(ValueError, match=r"table 'user': .*admission_counters=512"):
        cuembed.load(path, run.tables)
    report = run.load(path, partial=True)
    assert (report.loaded["user"], report.without_state) == (len(saved.table), ["user", "item"])
    assert_same(run.table.rows(run.table.ids()), saved.table.rows(saved.table.ids()))
    other = table_with(backend, IDS)
    assert cuembed.load(path, {"shop": other}, partial=True).left == ["shop"]
    assert other.ids().tolist() == IDS


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rows": None}, "lacks 'user.rows'"),
        ({"ids": np.array([9, -4])}, "not distinct and ascending"),
        ({"ids": np.arange(3)}, r"'user.rows' is float32 of shape \(\d+, 6\)"),
        ({"ids": np.zeros((2, 2), np.int64)}, "'user.ids' is int64 of shape"),
        ({"usage": np.zeros(3, np.float32)}, "'user.usage' is float32"),
        ({"free_rows": np.array([10**12])}, "do not name each row once"),
        ({"counters": np.zeros(3, np.int64)}, "'counters' has shape"),
    ],
)
def test_contents_that_do_not_fit_together_change_nothing(backend, path, changes, words):
    Run(backend, max_rows=40).train(range(3)).save(path)
    rewrite(path, **changes)
    run = Run(backend, max_rows=40).train(range(5, 7))
    before = run.contents()
    with pytest.raises(ValueError, match=f"^load: .*{words}"):
        run.load(path)
    assert run.contents() == before


def test_a_damaged_byte_anywhere_never_gives_another_table(path):
    def new_table():
        return cuembed.DynamicTable(1, max_rows=4, admit_after=2, admission_counters=4)

    def contents(table):
        return {name: array.tolist() for name, array in table._state().items()}

    saved = new_table()
    saved.assign([5, -5, 7], [[1], [2], [3]])
    saved.remove([5])
    cuembed.forward(saved, [[7, 8]], mode="sum", return_transpose=True)
    cuembed.save(path, saved)
    whole, empty = path.read_bytes(), contents(new_table())
    # Every third byte is enough to reach each array and each name.
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        table = new_table()
        try:
            cuembed.load(path, table)
        except ValueError:
            assert contents(table) == empty
        else:
            assert contents(table) == contents(saved)


def test_a_refusal_of_one_table_spares_the_others(backend, path, monkeypatch):
    cuembed.save(path, [table_with(backend, IDS), table_with(backend, IDS), counting_table()])
    first, plain = table_with(backend, [1]), np.zeros((6, 4), np.float32)
    for second, words in [
        (table_with(backend, [], max_rows=4), "table '1': there are 5 ids, but .* max_rows is 4"),
        (table_with(backend, [], width=3), r"'1.rows' is float32 of shape \(5, 4\)"),
        (table_with(backend, [], dtype="float16"), "to load it into is float16"),
        (counting_table(4, 5), "'1' has raw ids in the file, but .* has numbered rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            cuembed.load(path, [first, second, plain])
    with pytest.raises(ValueError, match="'2' has numbered rows in the file"):
        cuembed.load(path, {"2": first})

    def reserve(*_):
        raise MemoryError

    monkeypatch.setattr(cuembed.DynamicTable, "reserve", reserve)
    with pytest.raises(MemoryError):
        cuembed.load(path, {"2": plain, "0": first})
    assert first.ids().tolist() == [1] and not plain.any()


def test_names_and_optimizers_that_do_not_fit(backend, path):
    table = table_with(backend, IDS)
    with pytest.raises(ValueError, match=r"cannot be named 'a\.rows'"):
        cuembed.save(path, {"a": table, "a.rows": counting_table()})
    with pytest.raises(ValueError, match="not among those given"):
        cuembed.save(path, table, cuembed.optim.Adam(table_with(backend, IDS), 0.1))
    optimizers = [cuembed.optim.Adam(table, 0.1) for _ in range(2)]
    cuembed.save(path, {"renamed": table}, optimizers[0])
    cuembed.load(path, {"renamed": table}, optimizers[1])
    assert_same_state(*optimizers)
    with pytest.raises(ValueError, match="a different optimizer"):
        cuembed.load(path, {"renamed": table}, cuembed.optim.Adagrad(table, 0.1))


def test_a_quantized_table_keeps_its_ids(backend, path):
    def quantized(ids, format="int4"):
        return cuembed.quantize(table_with(backend, ids, width=3), format)

    saved, asked = quantized(IDS), backend.put([0, 5, -1])
    cuembed.save(path, saved)
    for table in (quantized([]), quantized(IDS[::-1])):
        cuembed.load(path, table)
        assert table.ids.tolist() == IDS
        assert_same(*(cuembed.forward(own, asked, mode="concat") for own in (table, saved)))
    for table, words in [
        (quantized([1, 2, 3, 4, 5]), "other ids than the file"),
        (quantized([], "int8"), r"is quantized \(int4, width 3\)"),
        (table_with(backend, [], width=3), "to load it into is not quantized"),
        (cuembed.TableSet({"table": quantized([])}, mode="sum"), "load the tables first"),
    ]:
        with pytest.raises(ValueError, match=words):
            cuembed.load(path, table)
