"""Checks updates one at a time, each from the state that the device really had."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np

import cuembed

from ..ops.batches import seeded, small_integers
from ..ops.checks import Stages, assert_matches
from ..ops.reference import Reference
from ..tables.sets import Model, SetReference, set_bags
from ..targets import numpy_type, type_name
from .rules import RULES, STATE, Bounded, updated


def make_optimizer(rule, tables, lr=0.25, **changes):
    name, options = RULES[rule]
    return getattr(cuembed.optim, name)(tables, lr, **{**options, **changes})


class Training:
    """An optimizer with state that differs everywhere, so that a wrong address shows."""

    def __init__(self, target, rule, tables, stochastic_rounding=True):
        self.target, self.rule, self.is_stochastic = target, rule, stochastic_rounding
        self.tables = tables.tables if isinstance(tables, cuembed.TableSet) else {"table": tables}
        self.opt = make_optimizer(rule, tables, stochastic_rounding=stochastic_rounding)
        self.stage = Stages()
        for name, array in self.opt.state_dict().items():
            if array.ndim:
                array[...] = target.put(seeded(name).uniform(0.5, 2, array.shape), "float32")

    def read(self):
        """Copies of the tables and of all state."""
        arrays = {**self.tables, **self.opt.state_dict()}
        return {name: self.target.get(array) for name, array in arrays.items()}

    def assert_holds(self, expected):
        for name, values in self.read().items():
            with self.stage(name):
                assert_matches(values, expected[name])
        self.stage.finish()

    @contextmanager
    def expecting(self, label, grads):
        """The calls inside make one update. `grads` has (rows, Exact) for each table."""
        before = self.read()
        yield
        after = self.read()
        with self.stage(f"{label}, step count"):
            assert_matches(after["step"], before["step"] + 1)
        for (name, table), (rows, gradient) in zip(self.tables.items(), grads, strict=True):
            others = np.ones(table.shape[0], bool)
            others[rows] = False
            for key, new in self._expected(name, before, rows, gradient).items():
                where = f"{label}, {key} of {tuple(table.shape)}"
                got, old = (values[key].reshape(len(others), -1) for values in (after, before))
                with self.stage(f"{where}, the {len(rows)} named rows"):
                    assert_matches(got[rows], new.values, new.error)
                with self.stage(f"{where}, the other rows"):
                    assert_matches(got[others], old[others])

    def _expected(self, name, before, rows, gradient):
        dtype = type_name(self.tables[name])
        eps = float(np.finfo(np.float64 if dtype == "float64" else np.float32).eps)

        def named(key):
            return Bounded(before[key].reshape(len(before[key]), -1)[rows], 0.0, eps)

        g = Bounded(gradient.values, (gradient.terms + 3) * eps * gradient.scale, eps)
        state = {array: named(f"{name}.{array}") for array in STATE[self.rule]}
        w, state = updated(self.rule, named(name), g, state, before["lr"], before["step"] + 1)
        stored = ml_dtypes.finfo(numpy_type(dtype))
        w.error = w.error + float(stored.smallest_subnormal)
        w = w.rounded(float(stored.eps) / (1 if self.is_stochastic else 2))
        return {name: w, **{f"{name}.{array}": new for array, new in state.items()}}


def summed_exactly(gradient):
    return gradient._replace(scale=np.zeros_like(gradient.scale))


def lone_table(table, batch):
    return Model([table], [0], [batch.mode])


def prepare_step(target, model, tables, batch, seed=0):
    """A host gradient, `t`, and the gradients that they make. `tables` is a set or one array."""
    is_set = isinstance(tables, cuembed.TableSet)
    arrays = list(tables.tables.values()) if is_set else [tables]
    if "max" in model.modes:  # the winners are those of the present tables
        model = Model([target.get(array) for array in arrays], model.features, model.modes)
    if is_set:
        reference = SetReference(model, batch)
        gradient = small_integers(seeded(seed), reference.shape, 4)
        grads = reference.compressed_backward(gradient)
        _, t = tables.forward(**set_bags(target, model, batch), return_transpose=True)
    else:
        gradient = small_integers(seeded(seed), (*batch.leading_shape, tables.shape[1]), 4)
        grads = [Reference(batch, model.tables[0]).compressed_backward(gradient)]
        _, t = cuembed.forward(tables, **batch.on(target), return_transpose=True)
    grads = [
        (rows, summed_exactly(exact) if model.has_exact_sums(number) else exact)
        for number, (rows, exact) in enumerate(grads)
    ]
    return gradient, t, grads


def check_steps(target, rules, model, tables, batch, *, grad_dtype=None, place=None, **options):
    """One step of each rule in turn on the same tables; a rule named twice takes a second step."""
    stage, trainings, step = Stages(), {}, None
    for number, rule in enumerate(rules):
        if rule not in trainings:
            trainings[rule] = Training(target, rule, tables, **options)
        training = trainings[rule]
        training.stage = stage
        if step is None or "max" in model.modes:
            step = prepare_step(target, model, tables, batch)
        gradient, t, grads = step
        dtype = grad_dtype or type_name(next(iter(training.tables.values())))
        with training.expecting(f"update {number} ({rule})", grads):
            training.opt.step((place or target.put)(gradient, dtype), t)
    stage.finish()


def check_table_steps(target, rules, table, batch, dtype="float32", *, place=None, **options):
    ours = (place or target.put)(table, dtype)
    check_steps(target, rules, lone_table(table, batch), ours, batch, place=place, **options)


def padded_rows(target, start, gap):
    """A `place` that puts each row `start` elements into a longer one."""

    def place(values, dtype):
        ends = [(0, 0)] * (values.ndim - 1) + [(start, gap)]
        whole = target.put(np.pad(values, ends, constant_values=np.nan), dtype)
        return whole[..., start : start + values.shape[-1]]

    return place
