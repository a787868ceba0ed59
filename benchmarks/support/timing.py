"""Median times in microseconds, from a cold cache."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

Work = Callable[[], object]

SPIN_CYCLES = 600_000  # a third of a millisecond, in which the host queues a whole step


class Timer:
    """Times CPU work."""

    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        # NumPy reads it on one thread, so that no library starts with its workers awake.
        self._buffer = np.ones(128 << 17, dtype=np.int64)

    def _clear_cache(self) -> None:
        self._buffer.sum()

    def _wait(self) -> None:
        """CPU calls return when they are done."""

    def wall_clock(self, work: Work, repeats: int | None = None) -> float:
        times = []
        for _ in range(repeats or self.repeats):
            self._clear_cache()
            self._wait()
            start = time.perf_counter()
            result = work()
            self._wait()
            times.append(time.perf_counter() - start)
            del result
        return statistics.median(times) * 1e6

    def time(self, work: Work, repeats: int | None = None) -> float:
        return self.wall_clock(work, repeats)

    def in_turns(self, works: dict[str, Work]) -> dict[str, float]:
        """By wall clock. Taking turns, all meet the same heap and the same slow spells."""
        rounds = [
            {name: self.wall_clock(work, repeats=1) for name, work in works.items()}
            for _ in range(self.repeats)
        ]
        return {name: statistics.median(times[name] for times in rounds) for name in works}


class GpuTimer(Timer):
    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self._device_buffer = torch.ones(256 << 18, dtype=torch.float32, device="cuda")

    def _clear_cache(self) -> None:
        self._device_buffer.sum()

    def _wait(self) -> None:
        torch.cuda.synchronize()

    def time(self, work: Work, repeats: int | None = None) -> float:
        """Between CUDA events, behind a spin kernel, so that the host's time is not counted."""
        events = []
        for _ in range(repeats or self.repeats):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._clear_cache()
            torch.cuda._sleep(SPIN_CYCLES)
            start.record()
            work()
            stop.record()
            events.append((start, stop))
        self._wait()
        return float(statistics.median(start.elapsed_time(stop) for start, stop in events)) * 1e3


def loop_times(
    loops: dict[str, Work], rounds: int, steps: int = 20, only_host: bool = False
) -> dict[str, float]:
    """A step's time in loops that wait for the GPU only at their end, with warm caches.

    The loops take turns, so that a slow spell of the machine hits them all. With `only_host` the
    clock stops before the wait.
    """
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, step in loops.items():
            for _ in range(max(steps // 4, 1)):
                step()
            wait()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            if not only_host:
                wait()
            times[name].append((time.perf_counter() - start) / steps)
    return {name: statistics.median(found) * 1e6 for name, found in times.items()}
