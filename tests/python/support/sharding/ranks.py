"""Processes that form a group once, and then run one test's function after another."""

import gc
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import cuembed

PATIENCE_SECONDS = 120
PRELOADED = ["pytest", "cuembed.torch", "torch._dynamo", "torch.distributed.checkpoint.state_dict"]


def serve(rank, size, backend, device, store, pipe):
    # A collection would visit, and so copy, every page that this process shares with the server.
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    cuembed.set_num_threads(1)
    # Longer than the parent waits, so that a hang cannot pass for an error.
    timeout = timedelta(seconds=10 * PATIENCE_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((function(device, *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, size, backend, device, folder):
        self.size, self.device = size, device
        self._backend, self._folder = backend, folder
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, function, *arguments, may_die=()):
        """What `function(device, *arguments)` returns on each rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results, waiting = [None] * self.size, list(self._pipes)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, f"ranks {list(map(self._pipes.index, waiting))} hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    rank = self._pipes.index(pipe)
                    results[rank] = self._answer(rank, rank in may_die)
        except BaseException:
            self.stop()
            raise
        return results

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _answer(self, rank, may_die):
        try:
            result, failure = self._pipes[rank].recv()
        except EOFError:
            assert may_die, f"rank {rank} died"
            return None
        assert failure is None, f"rank {rank}: {failure}"
        return result

    def _start(self):
        self._starts += 1
        # Importing PyTorch takes longer than most tests, so all ranks are forked from one server.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        setting = self.size, self._backend, self.device, self._folder / f"store{self._starts}"
        for rank in range(self.size):
            own, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, *setting, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(own)
