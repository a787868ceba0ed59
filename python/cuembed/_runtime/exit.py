"""A process that ends with an error that nobody has collected prints it, and fails."""

import atexit
import os
import sys

from .. import _core
from . import DEFERRED_ERRORS, may_have_deferred_errors, synchronize

# An exit priority below all of `multiprocessing`'s own, so that the report comes last.
_LAST = -1000


def _report() -> bool:
    """Prints every stream's error, and returns whether there was one."""
    found = False
    while True:
        try:
            synchronize()
            return found
        except DEFERRED_ERRORS as error:
            found = True
            print(
                f"cuembed: an error was never collected: {type(error).__name__}: {error}",
                file=sys.stderr,
            )
        except RuntimeError:
            # A failed CUDA context is for its framework to report.
            return found


def _at_exit() -> None:
    if _report():
        _core.fail_at_exit()


def _at_worker_exit() -> None:
    if _report():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _watch_worker(*_: object) -> None:
    """A forked worker of `multiprocessing` runs no exit handler but that module's own."""
    from multiprocessing import util

    util.Finalize(None, _at_worker_exit, exitpriority=_LAST)


def _after_fork() -> None:
    # A child can use neither CUDA nor JAX if its parent has, nor should it report its errors.
    if may_have_deferred_errors():
        atexit.unregister(_at_exit)
    elif util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_watch_worker, _watch_worker)


def watch() -> None:
    atexit.register(_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing and multiprocessing.parent_process()
    if multiprocessing and is_worker and multiprocessing.get_start_method() != "spawn":
        _watch_worker()
