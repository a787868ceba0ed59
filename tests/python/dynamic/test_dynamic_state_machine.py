"""Seeded runs of every call on a dynamic table, beside a Python dict."""

import copy
import pickle
from collections import Counter
from dataclasses import dataclass

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.ops.checks import assert_matches, reported
from support.tables.dynamic import EXTREMES, host, ids_of, look_up, new_table, put_ids

import cuembed

IDS = strategies.lists(strategies.sampled_from([*EXTREMES, *range(2, 12)]), max_size=8)


@dataclass(eq=False)
class Row:
    value: float = 0
    momentum: float = 0
    uses: int = 1
    last_period: int = 0


class Table(RuleBasedStateMachine):
    """All numbers are small multiples of powers of two, so the dict's are exact."""

    target = None

    @initialize(
        max_rows=strategies.sampled_from([None, 1, 5, 12]),
        evict=strategies.sampled_from(["lru", "lfu"]),
        admit_after=strategies.sampled_from([1, 1, 2, 3]),
    )
    def start(self, **options):
        self.table = new_table(
            self.target, 2, init=cuembed.init.Constant(8), admission_counters=4096, **options
        )
        self.optimizer = cuembed.optim.SGD(self.table, 1, momentum=1)
        self.rows, self.steps_of, self.counted = {}, Counter(), set()
        self.period = self.step_start = 1
        self.pending = []

    def name(self, row):
        row.uses += row.last_period < self.step_start
        row.last_period = self.period

    def worth(self, row):
        return (row.uses if self.table.evict == "lfu" else 0, row.last_period)

    def make_room(self, wanted, spared=()):
        """Checks whom the table has evicted, which among equals is its own choice."""
        lacking = len(self.rows) + wanted - (self.table.max_rows or 10**6)
        idle = {
            i: row
            for i, row in self.rows.items()
            if row.last_period != self.period and i not in spared
        }
        gone = self.rows.keys() - ids_of(self.table)
        assert gone <= idle.keys()
        assert (
            sorted(self.worth(idle[i]) for i in gone)
            == sorted(map(self.worth, idle.values()))[: max(lacking, 0)]
        )
        for own in gone:
            del self.rows[own]
        return wanted - max(lacking - len(gone), 0)

    def check(self, out, ids):
        assert_matches(
            self.target.get(out)[:, 1], [self.rows[i].value if i in self.rows else 0 for i in ids]
        )

    @rule(ids=IDS)
    def infer(self, ids):
        self.check(cuembed.forward(self.table, put_ids(self.target, ids), mode="concat"), ids)

    @rule(ids=IDS)
    def look_up(self, ids):
        out, t = look_up(self.target, self.table, ids)
        new = [i for i in dict.fromkeys(ids) if i not in self.rows]
        for own in set(ids) - set(new):
            self.name(self.rows[own])
        self.steps_of.update(set(new) - self.counted)
        self.counted.update(new)
        due = [i for i in new if self.steps_of[i] >= self.table.admit_after]
        for own in due[: self.make_room(len(due))]:
            self.rows[own] = Row(8, last_period=self.period)
        self.check(out, ids)
        self.pending.append((out * 0 + 1, t, [(i, self.rows[i]) for i in ids if i in self.rows]))

    @rule(ids=IDS)
    def train(self, ids):
        self.look_up(ids)
        self.update(is_oldest=False)

    @precondition(lambda self: self.pending)
    @rule(is_oldest=strategies.booleans())
    def update(self, is_oldest):
        gradient, t, named = self.pending.pop(0 if is_oldest else -1)
        if any(self.rows.get(i) is not row for i, row in named):
            with reported(ValueError, "evicted, removed or loaded"):
                self.optimizer.step(gradient, t)
            return
        self.optimizer.step(gradient, t)
        for (_, row), count in Counter(named).items():
            self.name(row)
            row.momentum += count
            row.value -= row.momentum
        self.step_start = self.period = self.period + 1
        self.counted.clear()

    @rule()
    def unpin(self):
        self.table.unpin()
        self.period += self.table.max_rows is not None

    @rule(ids=IDS)
    def assign(self, ids):
        rows = self.target.put(np.arange(len(ids))[:, None] * [1, 1], "float32")
        new = [i for i in dict.fromkeys(ids) if i not in self.rows]
        kept = set(ids) | {i for i, row in self.rows.items() if row.last_period == self.period}
        if len(kept) > (self.table.max_rows or 10**6):
            with reported(ValueError, "do not fit"):
                self.table.assign(put_ids(self.target, ids), rows)
            return
        self.table.assign(put_ids(self.target, ids), rows)
        assert self.make_room(len(new), ids) == len(new)
        for value, own in enumerate(ids):
            row = self.rows.setdefault(own, Row())
            row.value, row.last_period = value, max(row.last_period, self.period - 1)

    @rule(ids=IDS)
    def remove(self, ids):
        self.table.remove(put_ids(self.target, ids))
        self.rows = {i: row for i, row in self.rows.items() if i not in ids}

    @precondition(lambda self: self.table.max_rows is None)
    @rule()
    def grow(self):
        self.table.reserve(self.table.capacity + 100)

    @rule(in_place=strategies.booleans())
    def resume(self, in_place):
        state = copy.deepcopy(self.optimizer.state_dict())
        if in_place:
            self.table._load(self.table._state())
        else:
            self.table, self.pending = pickle.loads(pickle.dumps(self.table)), []
            self.optimizer = cuembed.optim.SGD(self.table, 1, momentum=1)
        self.optimizer.load_state_dict(state)
        self.rows = copy.deepcopy(self.rows)

    @invariant()
    def agrees(self):
        ids = sorted(self.rows)
        assert ids_of(self.table) == ids
        self.check(self.table.rows(put_ids(self.target, ids)), ids)
        momentum = host(self.optimizer.state_dict()["table.momentum"])[:, 0]
        assert_matches(momentum, [self.rows[i].momentum for i in ids])


@pytest.mark.drawn(4)
def test_a_table_beside_a_dict(backend, shard, request):
    number, cases = shard
    settings = hypothesis.settings(
        max_examples=cases,
        stateful_step_count=50,
        database=None,
        phases=["generate"] if backend.on_gpu else ["generate", "shrink"],
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seed = hypothesis.seed(f"{request.config.getoption('--drawn-seed')} {number}")
    run_state_machine_as_test(seed(type("Table", (Table,), {"target": backend})), settings=settings)
