"""Lets gloo's worker threads finish before Python shuts down.

A worker frees a collective's tensors after the caller has stopped waiting for it, and needs the GIL
to do so. If Python begins to shut down just then, it ends that thread, which aborts the process.
`destroy_process_group` does not join the workers while a module still refers to the group.
"""

import atexit
import time
from contextlib import suppress
from glob import glob
from pathlib import Path

# How Linux's status line shows a worker that is running, or is waiting for a processor.
_RUNNABLE = b"(pt_gloo_runloop) R"
_PATIENCE_SECONDS = 5


def _has_runnable_worker() -> bool:
    for status in glob("/proc/self/task/*/stat"):
        # Any thread may end while we look.
        with suppress(OSError):
            if _RUNNABLE in Path(status).read_bytes():
                return True
    return False


@atexit.register
def _wait_for_workers() -> None:
    """A worker that waits for another rank is asleep, so a dead rank does not delay the exit."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        # Sleeping gives up the GIL, which wakes a worker that waits for it.
        time.sleep(0.001)
        if not _has_runnable_worker():
            return
