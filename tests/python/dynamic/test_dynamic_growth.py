"""Growth and its memory, waits for the GPU, graphs and threads."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ops.checks import assert_matches, reported
from support.runtime.memory import MB, memory_limit
from support.runtime.programs import run_python
from support.tables.dynamic import contents, host, ids_of, look_up, new_table, put_ids, train
from support.targets import load

import cuembed

ZERO = cuembed.init.Constant(0)


def test_growth_is_rare_and_changes_no_bit(backend):
    grown, reserved = (new_table(backend, 300, dtype="bfloat16") for _ in range(2))
    reserved.reserve(80_000)
    optimizers = [cuembed.optim.RowwiseAdam(table, 0.1) for table in (grown, reserved)]
    capacities = set()
    for step in range(40):
        ids = put_ids(backend, np.arange(2000) + 1500 * step)
        for table, optimizer in zip((grown, reserved), optimizers, strict=True):
            optimizer.step(*cuembed.forward(table, ids, mode="concat", return_transpose=True))
        capacities.add(grown.capacity)
    assert len(capacities) <= 7
    some = put_ids(backend, np.arange(0, 60_000, 37))
    assert_matches(backend.get(grown.rows(some)), backend.get(reserved.rows(some)))
    for key, state in optimizers[0].state_dict().items():
        assert np.array_equal(host(state), host(optimizers[1].state_dict()[key]))


def test_a_transpose_outlives_the_growth_of_its_set(backend):
    tables = [
        new_table(backend, init=ZERO),
        backend.put(np.zeros((3, 4)), "float32"),
        new_table(backend, init=ZERO),
    ]
    together = cuembed.TableSet(tables, mode="sum")
    optimizer = cuembed.optim.SGD(together, 1, momentum=0.5)
    out, t = together.forward(put_ids(backend, [[[7]], [[2]], [[9]]]), return_transpose=True)
    for rows in (1000, 50_000):
        look_up(backend, tables[0], np.arange(100, rows))
        optimizer.step(out + 1, t)
    assert_matches(backend.get(tables[0].rows([7, 100]))[:, 0], [-2.5, 0])
    assert_matches(backend.get(tables[1])[:, 0], [0, 0, -2.5])
    assert_matches(backend.get(tables[2].rows([9]))[:, 0], [-2.5])


@pytest.mark.parametrize("max_rows", [None, 100_000])
def test_the_map_takes_at_most_48_bytes_a_row(backend, max_rows):
    table = new_table(backend, max_rows=max_rows)
    table.reserve(100_000)
    assert table.stats()["map_bytes"] <= 48 * table.capacity


def test_the_state_of_an_optimizer_goes_with_it(backend):
    table = new_table(backend)
    kept, dropped = cuembed.optim.Adagrad(table, 1), cuembed.optim.Adam(table, 1)
    train(backend, table, kept, [1])
    assert table.stats()["state_bytes"] == 3 * table.stats()["row_bytes"]
    del dropped
    gc.collect()
    assert table.stats()["state_bytes"] == table.stats()["row_bytes"]
    train(backend, table, kept, [1, 2])
    assert host(kept.state_dict()["table.sum"])[:, 0].tolist() == [2, 1]


def test_running_out_of_host_memory_loses_nothing():
    cpu = load("numpy")
    table = new_table(cpu, 1024)
    optimizer = cuembed.optim.Adam(table, 0.1)
    train(cpu, table, optimizer, np.arange(600))
    before, state = contents(table), optimizer.state_dict()
    many = np.arange(12_000).reshape(1, -1)
    # There is room for the rows, but not for their state.
    with memory_limit(cpu, 80 * MB):
        with pytest.raises(MemoryError, match="12000 rows; nothing was changed"):
            cuembed.forward(table, many, mode="sum", return_transpose=True)
        cuembed.forward(table, many[:, :600], mode="sum", return_transpose=True)
        table.reserve(4000)
    assert contents(table) == before
    assert np.array_equal(optimizer.state_dict()["table.exp_avg"], state["table.exp_avg"])


def test_running_out_of_gpu_memory_loses_nothing(torch_gpu):
    table = new_table(torch_gpu, 1 << 20)
    optimizer = cuembed.optim.Adagrad(table, 0.1)
    train(torch_gpu, table, optimizer, np.arange(10))
    before = table.rows(table.ids())
    # This asks for 4 TB, and so takes no memory from anyone else.
    with pytest.raises(MemoryError, match="nothing was changed"):
        cuembed.forward(
            table, put_ids(torch_gpu, [np.arange(1 << 20)]), mode="sum", return_transpose=True
        )
    assert ids_of(table) == list(range(10))
    assert_matches(train(torch_gpu, table, optimizer, np.arange(11))[:10], torch_gpu.get(before))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a table is copied to grow")
def test_a_large_table_grows_without_a_second_copy():
    program = """
import numpy as np, cuembed
from support.runtime.memory import MB, memory_limit
from support.targets import load
cuembed.set_num_threads(1)
table = cuembed.DynamicTable(1024)
table.reserve(300_000)
table.assign([5], np.ones((1, 1024)))
with memory_limit(load("numpy"), 300 * MB):
    table.reserve(350_000)
print(table.stats()["row_bytes"] // MB, table.rows([5]).sum())
"""
    assert run_python("-c", program, PYTHONPATH=":".join(sys.path)).split() == ["1367", "1024.0"]


def test_threads_that_share_tables_lose_no_id_and_no_update(backend):
    tables = [new_table(backend, init=ZERO) for _ in range(2)]
    sets = [cuembed.TableSet(own, mode="sum") for own in (tables, tables[::-1])]
    optimizers = [cuembed.optim.SGD(own, 1) for own in sets]

    def work(thread):
        for step in range(50):
            ids = [[[-1, *range(start := 1000 * thread + 20 * step, start + 20)]]] * 2
            out, t = sets[thread % 2].forward(put_ids(backend, ids), return_transpose=True)
            optimizers[thread % 2].step(out * 0 + 1, t)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for table in tables:
        assert backend.get(table.rows(table.ids()))[:, 0].tolist() == [-200] + [-1] * 4000


@pytest.mark.parametrize("max_rows", [None, 5000])
def test_a_steady_step_does_not_wait_for_the_gpu(torch_gpu, max_rows):
    together = cuembed.TableSet(
        [new_table(torch_gpu, max_rows=max_rows) for _ in range(3)], mode="sum"
    )
    optimizer = cuembed.optim.Adam(together, 0.1)
    batches = [put_ids(torch_gpu, np.arange(3000).reshape(3, 100, 10) + 500 * i) for i in range(8)]
    for number, ids in enumerate(batches):
        if number == 3:
            torch_gpu.wait()
            for _ in range(10):
                torch_gpu.spin()
            (behind := torch_gpu.xp.cuda.Event()).record()
        optimizer.step(*together.forward(ids, return_transpose=True))
    assert not behind.query()


@pytest.mark.parametrize("max_rows", [None, 3000])
def test_a_graph_replays_admission_and_eviction(gpu, max_rows):
    def job():
        tables = [
            new_table(gpu, max_rows=max_rows, admit_after=2, admission_counters=99_999)
            for _ in range(2)
        ]
        together = cuembed.TableSet(tables, mode="mean")
        optimizer = cuembed.optim.Adam(together, 0.1)
        for table in tables:
            table.reserve(max_rows or 20_000)
        return tables, lambda: optimizer.step(*together.forward(ids, return_transpose=True))

    ids = put_ids(gpu, np.zeros((2, 200, 10)))
    (replayed, captured), (eager, step) = job(), job()
    stream = gpu.new_stream()
    replay = gpu.capture(stream, captured)[1]
    for number in range(8):
        ids[...] = put_ids(gpu, np.arange(4000).reshape(2, 200, 10) + 900 * number)
        gpu.wait()
        captured() if number == 5 else replay()
        cuembed.synchronize(stream)
        step()
    assert list(map(contents, replayed)) == list(map(contents, eager))
    # 6,500 ids were named twice, and a few more are admitted early.
    assert len(eager[0]) in ([max_rows] if max_rows else range(6500, 6550))


def test_a_replay_that_runs_out_changes_nothing_and_holds_the_table_in_place(torch_gpu):
    table = new_table(torch_gpu, init=ZERO)
    optimizer = cuembed.optim.SGD(table, 1)
    ids, stream = put_ids(torch_gpu, np.arange(200)), torch_gpu.new_stream()

    def step():
        out, t = cuembed.forward(table, ids, mode="concat", return_transpose=True)
        optimizer.step(out * 0 + 1, t)

    replay = torch_gpu.capture(stream, step)[1]
    replay()
    cuembed.synchronize(stream)
    ids += 100
    torch_gpu.wait()
    with reported(RuntimeError, "needs 300 rows for its new ids, but has room for 256"):
        replay()
    assert torch_gpu.get(table.rows(table.ids()))[:, 0].tolist() == [-1] * 200
    for grow in (step, lambda: table.reserve(1000)):
        with pytest.raises(RuntimeError, match="a CUDA graph has its addresses"):
            grow()
    del replay
    gc.collect()
    step()
    assert len(table) == 300


def test_errors_that_nobody_collects_are_reported_at_exit(torch_gpu):
    program = """
import torch, cuembed
table, ids = cuembed.DynamicTable(4, device="cuda"), torch.arange(300, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    cuembed.forward(table, ids, mode="concat", return_transpose=True)
graph.replay()
table.rows(ids)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1
    assert "never collected: TableFull: forward: the table needs 300 rows" in done.stderr
    assert "never collected: KeyError" in done.stderr


def test_a_table_may_be_collected_while_a_graph_is_captured(torch_gpu):
    tables = [new_table(torch_gpu, 1024, max_rows=20_000)]
    count = torch_gpu.put([0])

    def work():
        tables.clear()
        count.add_(1)

    torch_gpu.capture(torch_gpu.new_stream(), work)[1]()
    torch_gpu.wait()
    assert torch_gpu.get(count).tolist() == [1]


def test_calls_on_two_streams_follow_each_other(gpu):
    table, ids = new_table(gpu, init=ZERO), put_ids(gpu, [4])
    ones, streams = gpu.put(np.ones((1, 4)), "float32"), [gpu.new_stream(), gpu.new_stream()]
    gpu.wait()
    with gpu.use(streams[0]):
        gpu.spin()
        table.assign(ids, ones)
    with gpu.use(streams[1]):
        out = cuembed.forward(table, ids, mode="concat")
    gpu.wait()
    assert gpu.get(out).tolist() == [[1] * 4]
