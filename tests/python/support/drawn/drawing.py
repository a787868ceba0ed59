"""Runs a test on cases that Hypothesis draws.

Hypothesis draws and shrinks a tape of bytes, and a test reads its choices off that; a failure
prints them. With a strategy for each choice, drawing costs more than checking, and nearly half of
the cases repeat another's shapes. The numbers that fill the arrays come from a seed on the tape.
"""

import inspect
import io
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from cuembed import _core

from ..ops.batches import seeded, small_integers
from ..ops.checks import dirty_memory
from ..targets import FLOATS, Target, drain_errors, numpy_type, type_name

# Loads, quads, warps, slices, rounds, tiles, windows and tasks are powers of two in both back ends.
# The rest are the CPU's prefetch lead, the members of one select, and the GPU's tuning.
EDGES = sorted({*(2**k for k in range(33)), 48, 281, *_core.tuning_for(90).values()})
TAPE_BYTES = 192


def drawn(percent):
    """The test takes a `draw`, and runs on this part of `--drawn-cases`. The parts make 100."""

    def decorate(check):
        def test(request, shard, backend, set_threads, **fixtures):
            number, cases = shard
            counts = {"GPU" if backend.on_gpu else "CPU": 0}
            request.node.user_properties.append(("drawn_cases", counts))
            key = seeded(check.__name__, number, request.config.getoption("--drawn-seed"))
            # Shrinking takes minutes, which is too long to hold a GPU.
            phases = ["generate"] if backend.on_gpu else ["generate", "shrink"]

            @hypothesis.seed(int(key.integers(2**63)))
            @hypothesis.settings(
                max_examples=cases,
                database=None,
                deadline=None,
                phases=[hypothesis.Phase[name] for name in phases],
                report_multiple_bugs=False,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(strategies.binary(min_size=TAPE_BYTES, max_size=TAPE_BYTES))
            def run(tape):
                draw = Draw(tape, backend)
                set_threads(draw.pick("threads", [1, 2, 3, 5]))
                try:
                    check(backend=backend, draw=draw, **fixtures)
                finally:
                    hypothesis.note("\n".join(draw.choices))
                    errors = drain_errors()
                assert errors == []
                for device in counts:
                    counts[device] += 1

            run()

        names = {*inspect.signature(check).parameters, "request", "shard", "set_threads"} - {"draw"}
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in sorted(names)])
        return pytest.mark.drawn(percent)(test)

    return decorate


@lru_cache(4096)
def _near_edges(least, most, edges):
    near = {edge + step for edge in edges for step in (-1, 0, 1)}
    return tuple(sorted(size for size in {least, most, *near} if least <= size <= most))


class Draw:
    """Each choice has a label, and its plainest option first."""

    def __init__(self, tape, target):
        self.target, self.choices, self._tape = target, [], io.BytesIO(tape[4:])
        self.rng = np.random.default_rng(int.from_bytes(tape[:4], "big"))

    def pick(self, label, options):
        options = options if isinstance(options, Sequence) else list(options)
        size = (len(options).bit_length() + 9) // 8
        number = int.from_bytes(self._tape.read(size) or self.rng.bytes(size), "big")
        choice = options[number % len(options)]
        self.choices.append(f"{label}: {choice!r}")
        return choice

    def integer(self, label, least, most):
        return self.pick(label, range(least, most + 1))

    def maybe(self, label, one_in=2):
        return self.pick(label, [False] * (one_in - 1) + [True])

    def dtype(self, label="dtype"):
        return self.pick(label, FLOATS)

    def size(self, label, least, most, *edges):
        """Mostly an edge or its neighbour: one of `edges`, or of those that all kernels have."""
        # An empty case shows little, so it is rare.
        if least == 0 and (most <= 0 or self.maybe(f"{label} is 0", 24)):
            return 0
        least, most = max(least, 1), max(least, most)
        kind = self.pick(f"{label} is", ["near an edge", "anything", "large", "near its own edge"])
        if kind == "anything":
            return self.integer(label, least, most)
        sizes = _near_edges(least, most, edges if edges and "own" in kind else tuple(EDGES))
        return self.pick(label, sizes[-9:] if kind == "large" else sizes)

    def work(self):
        """How many numbers the case may read. Most are small, so that there can be many."""
        return 2 ** self.pick("log2 of the work", [8, 10, 11, 12, 13, 13, 14, 14, 15, 16, 17, 18])

    def width(self, work, label="width"):
        """Whole loads of 2, 4 or 8 columns have kernels of their own."""
        columns = self.pick(f"{label}, in units of", [1, 1, 2, 4, 8])
        most = self.pick(f"{label}, at most", [8, 40, 140, 520, 4104])
        return columns * self.size(label, 1, min(most, work // 4) // columns)

    def numbers(self, shape, dtype, is_exact, largest=8):
        """As float64. Sums of the exact ones do not round; the others use every bit of `dtype`."""
        if is_exact:
            return small_integers(self.rng, shape, largest)
        return self.rng.standard_normal(shape).astype(numpy_type(dtype)).astype(np.float64)

    def place(self, label, has_gaps=True):
        if not self.maybe(f"{label} is a view"):
            return Place(self.target)
        shift = self.pick(f"{label}, elements before it", [0, 1, 2, 3, 4, 8])
        gap = self.pick(f"{label}, between rows", [0, 1, 2, 3, 4, 8, 16]) if has_gaps else 0
        may_reverse = has_gaps and self.target.xp is np
        return Place(self.target, shift, gap, may_reverse and self.maybe(f"{label}, reversed", 6))

    def put(self, label, values, dtype):
        return self.place(label)(values, dtype)

    def memory(self, example):
        """Junk in what the library allocates, or else its quicker way to allocate."""
        return dirty_memory(example) if self.maybe("dirty memory") else nullcontext()


@dataclass
class Place:
    """Lays arrays out with junk before them, between their rows and after them."""

    target: Target
    shift: int = 0
    gap: int = 0
    is_reversed: bool = False

    def __call__(self, values, dtype=None):
        return self.with_buffer(values, dtype)[0]

    def with_buffer(self, values, dtype=None):
        dtype = dtype or values.dtype.name
        size = math.prod(self._padded(values.shape))
        buffer = np.full(self.shift + size + 8, np.nan if "float" in dtype else 113)
        buffer = buffer.astype(numpy_type(dtype))
        self._view(buffer, values.shape)[...] = values
        buffer = self.target.upload(buffer)
        return self._view(buffer, values.shape), buffer

    def read(self, buffer, shape):
        """What the array holds, once it is certain that the junk around it is whole."""
        host = self.target.get(buffer)
        view = self._view(host, shape)
        values = view.copy()
        view[...] = np.nan
        assert np.isnan(host).all(), "something was written beside the array"
        return values

    def _padded(self, shape):
        return (*shape[:-1], shape[-1] + self.gap)

    def _view(self, buffer, shape):
        padded = self._padded(shape)
        view = buffer[self.shift : self.shift + math.prod(padded)].reshape(padded)[..., : shape[-1]]
        return view[::-1] if self.is_reversed and len(shape) == 2 else view


class Output:
    """Where a result goes: to a new array of its source's type or another, or into `out`."""

    def __init__(self, draw, shape, source_dtype, forms=("new", "out_dtype", "out")):
        self.target, self.shape = draw.target, shape
        form = draw.pick("result", forms)
        self.dtype = source_dtype if form == "new" else draw.dtype("result's dtype")
        self.options = {"out_dtype": self.dtype} if form == "out_dtype" else {}
        self.start = small_integers(draw.rng, shape) if form == "accumulate" else None
        if form in ("out", "accumulate"):
            self._place = draw.place("out", has_gaps=len(shape) > 1)
            before = np.full(shape, np.nan) if form == "out" else self.start
            self.options["out"], self._buffer = self._place.with_buffer(before, self.dtype)
        if form == "accumulate":
            self.options["accumulate"] = True

    def read(self, result):
        assert type_name(result) == self.dtype
        if "out" not in self.options:
            return self.target.get(result)
        assert result is self.options["out"]
        return self._place.read(self._buffer, self.shape)
