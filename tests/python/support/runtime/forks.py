"""Programs that fork, each for a fresh interpreter: pytest's own has other libraries' threads."""

import multiprocessing
import sys
import tempfile
import threading

import numpy as np

import cuembed

ROWS, WIDTH = 5000, 16
FORK = multiprocessing.get_context("fork")


def numbered_rows():
    return np.repeat(np.arange(ROWS, dtype=np.float32)[:, None], WIDTH, axis=1)


def bags(seed, size=4000):
    return np.random.default_rng(seed).integers(ROWS, size=(size, 8))


def is_right(table, seed):
    indices = bags(seed)
    return bool((cuembed.forward(table, indices, mode="sum") == indices.sum(1)[:, None]).all())


def in_a_child(work):
    """What `work` returns there, or the message of its RuntimeError."""
    ours, theirs = FORK.Pipe()

    def run():
        try:
            theirs.send(work())
        except RuntimeError as error:
            theirs.send(str(error))

    child = FORK.Process(target=run)
    child.start()
    answer = ours.recv() if ours.poll(60) else "no answer"
    child.kill()
    child.join()
    return answer


def data_loader(device):
    """Workers look frozen tables up on the CPU, while their parent trains on `device`."""
    import torch

    import cuembed.torch

    frozen = numbered_rows()
    cached = cuembed.CachedTable(frozen, 256, "cpu")
    module = cuembed.torch.EmbeddingBag.from_pretrained(torch.from_numpy(frozen), mode="sum")

    def load(seed):
        indices = torch.from_numpy(bags(seed))
        results = [
            cuembed.forward(table, indices.numpy(), mode="sum") for table in (frozen, cached)
        ]
        return indices, [*map(torch.from_numpy, results), module(indices)]

    table = torch.zeros(ROWS, WIDTH, device=device)
    optimizer, counts = cuembed.optim.SGD(table, 1), torch.zeros(ROWS)
    loader = torch.utils.data.DataLoader(
        range(6), None, collate_fn=load, num_workers=2, multiprocessing_context=FORK, timeout=120
    )
    # Each pass forks anew, from a parent whose threads and caches are warm.
    for batches in (map(load, range(2)), loader, loader):
        for indices, results in batches:
            assert all((result == indices.sum(1, keepdim=True)).all() for result in results)
            out, t = cuembed.forward(table, indices.to(device), mode="sum", return_transpose=True)
            optimizer.step(torch.ones_like(out), t)
            counts += torch.bincount(indices.view(-1), minlength=ROWS)
    assert (table.cpu() == -counts[:, None]).all()
    print(int(optimizer.state_dict()["step"]))


def beside_a_busy_thread(kind):
    table = numbered_rows()
    if kind == "cached":
        table = cuembed.CachedTable(table, 256, "cpu")
    if kind == "dynamic":
        table = cuembed.DynamicTable(WIDTH)
        table.assign(np.arange(ROWS), numbered_rows())
    indices, done = bags(0, 40_000), threading.Event()

    def keep_busy():
        while not done.is_set():
            cuembed.forward(table, indices, mode="sum")

    thread = threading.Thread(target=keep_busy, daemon=True)
    thread.start()
    for seed in range(20):
        answer = in_a_child(lambda seed=seed: is_right(table, seed))
        print(answer)
        assert answer != "no answer"
    done.set()
    thread.join()
    assert is_right(table, 0)


def with_changes_in_a_cache():
    with tempfile.TemporaryFile() as file:
        host = np.memmap(file, np.float32, "w+", shape=(ROWS, WIDTH))
        cached = cuembed.CachedTable(host, 32, "cpu")
        optimizer = cuembed.optim.SGD(cached, 1)
        t = cuembed.transpose([7], num_rows=ROWS, mode="concat")

        def step():
            cuembed.forward(cached, [7], mode="concat")
            optimizer.step(np.ones((1, WIDTH), np.float32), t)

        def evict_everything():
            for start in range(8, ROWS, 32):
                cuembed.forward(cached, np.arange(start, ROWS)[:32].repeat(4), mode="concat")
            return float(cuembed.forward(cached, [7], mode="concat")[0, 0])

        step()
        print(in_a_child(evict_everything))
        print(host[7, 0])
        cached.flush()
        print(in_a_child(evict_everything))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
