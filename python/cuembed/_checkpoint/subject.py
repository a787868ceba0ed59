"""What a call was given to save or load, whichever framework it is of."""

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from .._frameworks import FRAMEWORKS
from .._optim.optimizer import Optimizer
from .._table_set import TableSet
from .._tables.dynamic import DynamicTable
from .._tables.quantized import QuantizedTable
from .._types import Array


class Counters(NamedTuple):
    step: int
    seed: int


class RowState(NamedTuple):
    """A dynamic table's float32 state array, which is reached only by row numbers."""

    read: Callable[[Array], Array]
    write: Callable[[Array, Array], None]
    # `(width,)`, or `()` for one number a row.
    row_shape: tuple[int, ...]


class Trained(NamedTuple):
    """An optimizer's state for one table."""

    # The optimizer's name for the table. If `table` is None, it is also the name among the tables.
    label: str
    table: Array | None
    # By their names in the file. None for a frozen table that has no state yet.
    arrays: Mapping[str, Array | RowState] | None
    # The tables of one owner share one step count.
    owner: Hashable
    read: Callable[[], Counters]
    write: Callable[[Counters], None]


class Subject:
    """Arrays, with an optimizer of `cuembed.optim`. PyTorch and JAX each have a subclass."""

    def __init__(self, tables: Any, optimizer: Any, state: object = None) -> None:
        if state is not None:
            raise TypeError("state is only for the optimizers of cuembed.jax.optim")
        self.tables = named(tables)
        self.optimizer, self._is_set = optimizer, isinstance(tables, TableSet)
        # The other names under which a file may hold a table.
        self.aliases: dict[str, list[str]] = {}

    def prepare_to_load(self, partial: bool) -> None:
        """Comes before anything else of a load."""

    def trained(self) -> list[Trained]:
        optimizer = self.optimizer
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer)
            raise TypeError(
                f"optimizer has type {kind.__module__}.{kind.__name__}, expected one from "
                "cuembed.optim, cuembed.torch.optim or cuembed.jax.optim"
            )
        state = optimizer._state
        arrays: dict[str, dict[str, Array]] = {label: {} for label in optimizer._tables}
        for key, array in state.items():
            label, dot, name = key.rpartition(".")
            if dot:
                arrays[label][name] = array
        for label, table in optimizer._tables.items():
            for own in optimizer._arrays if isinstance(table, DynamicTable) else ():
                arrays[label][own.name] = RowState(
                    partial(optimizer._read_state, label, own.name),
                    partial(optimizer._write_state, label, own.name),
                    own.shape_for((0, table.width))[1:],
                )
        counters = partial(_read_counters, state), partial(_write_counters, state)
        return [
            Trained(label, table, arrays[label], None, *counters)
            for label, table in optimizer._tables.items()
        ]

    def optimizers(self) -> list[Any]:
        """Those that `trained` lists the state of."""
        return [self.optimizer]

    def rate(self) -> float:
        return float(self.optimizer.lr)

    def make_state(self, labels: Collection[str]) -> None:
        """Gives state to these tables, whose `Trained.arrays` was None."""

    def adoption(self, name: str, new: QuantizedTable) -> Callable[[], None]:
        """What gives an empty quantized table the ids and the memory of a new one."""
        if self._is_set:
            raise ValueError("a TableSet cannot follow it to new rows; load the tables first")
        if self.tables[name]._is_in_weight:
            raise ValueError(
                "a PyTorch module that has it cannot follow it to new rows; give load the module"
            )
        self.tables[name]._check_not_in_graph()
        return partial(self.tables[name]._move_to, new)

    def loaded(self) -> tuple[Any, ...]:
        """What a load returns, where it cannot write in place."""
        return ()


def _read_counters(state: Mapping[str, Array]) -> Counters:
    return Counters(int(state["step"]), int(state["seed"]))


def _write_counters(state: Mapping[str, Array], counters: Counters) -> None:
    for key, value in counters._asdict().items():
        FRAMEWORKS.adapter_of(state[key]).fill(state[key], value)


def named(tables: Any) -> Mapping[str, Array]:
    if isinstance(tables, TableSet):
        return tables.tables
    if isinstance(tables, Mapping):
        return tables
    if isinstance(tables, Sequence) and not isinstance(tables, str):
        return {str(i): table for i, table in enumerate(tables)}
    return {"table": tables}


def subject_of(tables: Any, optimizer: Any, state: object) -> Subject:
    """A framework's subclass is imported by name, as its adapter is, since it is an extra."""
    for framework in ("jax", "torch"):
        if _is_in_use(framework, tables):
            adapter = import_module(f"cuembed.{framework}._checkpoint")
            subject: Subject | None = adapter.subject_of(tables, optimizer, state)
            if subject is not None:
                return subject
    return Subject(tables, optimizer, state)


def _is_in_use(framework: str, tables: Any) -> bool:
    # A model of PyTorch's own modules can come before cuembed.torch has been imported.
    module_class = getattr(sys.modules.get(f"{framework}.nn"), "Module", ())
    return f"cuembed.{framework}" in sys.modules or isinstance(tables, module_class)
