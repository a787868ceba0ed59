"""Limits on this process's memory, which leave the machine and the GPU to everyone else."""

import gc
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

MB = 1 << 20


def address_space():
    import resource

    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@contextmanager
def _on_host(spare):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a limit on the address space")
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (address_space() + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def _in_pytorch(cuda, spare):
    cuda.empty_cache()
    total = cuda.mem_get_info()[1]
    cuda.set_per_process_memory_fraction((cuda.memory_reserved() + spare) / total)
    try:
        yield
    finally:
        cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def _in_cupy(pool, spare):
    pool.free_all_blocks()
    before = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + spare)
    try:
        yield
    finally:
        pool.set_limit(size=before)


def memory_limit(target, spare):
    """Lets the target's device allocate only `spare` bytes more, and what its allocator holds."""
    gc.collect()
    if not target.on_gpu:
        return _on_host(spare)
    target.wait()
    if target.xp.__name__ == "torch":
        return _in_pytorch(target.xp.cuda, spare)
    return _in_cupy(target.xp.get_default_memory_pool(), spare)


def out_of_memory(target):
    """Expects what the framework itself raises, so that its users' handlers work."""
    if target.xp.__name__ != "torch":
        return pytest.raises(MemoryError)
    if target.on_gpu:
        return pytest.raises(target.xp.cuda.OutOfMemoryError)
    # The second is for the library's own scratch.
    return pytest.raises((RuntimeError, MemoryError), match=r"allocate memory|bad_alloc")
