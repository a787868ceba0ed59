"""Writes that must not be left half done."""

from collections.abc import Callable, Sequence


def run_to_the_end(steps: Sequence[Callable[[], object]]) -> None:
    """Runs all the steps, each of which can be repeated, even if an exception cuts one short.

    A signal's handler can raise at any point, as that of Ctrl-C does. The step is then run again,
    and the exception is raised after the last. An error that one step raises twice is its own, and
    ends the work.
    """
    done, failed_at, first = 0, -1, None
    while done < len(steps):
        try:
            while done < len(steps):
                steps[done]()
                done += 1
        except BaseException as error:
            if isinstance(error, Exception):
                if failed_at == done:
                    raise
                failed_at = done
            first = first or error
    if first is not None:
        raise first
