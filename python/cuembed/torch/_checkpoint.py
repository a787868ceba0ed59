"""Modules and fused optimizers, as `cuembed.save` and `cuembed.load` see them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._checkpoint.subject import Counters, RowState, Subject, Trained, named
from .._tables.quantized import QuantizedTable
from ._fused.by_id import LiveArray, free_waiting
from ._fused.combined import Combined, unwrapped
from ._fused.optimizer import FusedOptimizer
from ._fused.saved_state import Group
from ._fused.updates import State, state_arrays
from ._sharding.shard import shard_of
from ._tables.fused import fused_of
from ._tables.host_view import HostView
from ._tables.wrapped import QuantizedWeight, table_of, wrapped_among


def subject_of(tables: Any, optimizer: Any, state: object) -> Subject | None:
    optimizer = unwrapped(optimizer)
    is_ours = isinstance(tables, nn.Module) or isinstance(optimizer, FusedOptimizer | Combined)
    given = named(tables).values()
    if is_ours or wrapped_among(given) or any(map(shard_of, given)):
        return _TorchSubject(tables, optimizer, state)
    return None


class _TorchSubject(Subject):
    def __init__(self, tables: Any, optimizer: Any, state: object) -> None:
        found, aliases = (
            _tables_of(tables) if isinstance(tables, nn.Module) else (named(tables), {})
        )
        for name, table in found.items():
            if shard_of(table) or hasattr(table, "to_local"):
                raise TypeError(
                    f"table {name!r} is sharded, and a file holds only whole tables; use "
                    "torch.distributed.checkpoint"
                )
        super().__init__({name: table_of(table) for name, table in found.items()}, optimizer, state)
        self.aliases, self._weights = aliases, found
        self._names = {id(table): name for name, table in found.items()}
        members = optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer]
        self._fused = [own for own in members if isinstance(own, FusedOptimizer)]
        if isinstance(optimizer, Combined):
            self._check_dense([own for own in members if own not in self._fused])

    def _check_dense(self, optimizers: list[Any]) -> None:
        for own in optimizers:
            for parameter in (p for group in own.param_groups for p in group["params"]):
                if id(parameter) in self._names:
                    raise TypeError(
                        f"table {self._names[id(parameter)]!r} is updated by PyTorch's "
                        f"{type(own).__name__}, whose state a file cannot hold; give the table to "
                        "a fused optimizer, or leave the optimizer out and use its state_dict"
                    )

    def _listed(self) -> list[tuple[str, FusedOptimizer, Group, Tensor]]:
        each = [(o, g, p) for o in self._fused for g in o.param_groups for p in g["params"]]
        labels = [self._names.get(id(p), f"parameter {n}") for n, (*_, p) in enumerate(each)]
        return [(label, *own) for label, own in zip(labels, each, strict=True)]

    def trained(self) -> list[Trained]:
        if not self._fused:
            return super().trained()
        for optimizer in self._fused:
            optimizer._prepare_state()
        found = []
        for label, optimizer, group, table in self._listed():
            state = optimizer.state.get(table) or {}
            kinds = state_arrays(optimizer._rule(group))
            arrays = {kinds[key].name: _plain(state[key]) for key in kinds if state}
            # SGD keeps its buffer while a schedule holds the momentum at 0.
            if state.get("momentum_buffer") is not None:
                arrays["momentum"] = _plain(state["momentum_buffer"])
            counters = partial(_read, state, group), partial(_write, state, group)
            found.append(
                Trained(label, table_of(table), arrays if state else None, label, *counters)
            )
        return found

    def optimizers(self) -> list[Any]:
        return self._fused or super().optimizers()

    def rate(self) -> float:
        return float(self._fused[0].param_groups[0]["lr"]) if self._fused else super().rate()

    def adoption(self, name: str, new: QuantizedTable) -> Callable[[], None]:
        if not isinstance(weight := self._weights[name], QuantizedWeight):
            return super().adoption(name, new)
        weight._check_replaceable()
        replacement = QuantizedWeight.of(new, weight.dtype)
        return partial(setattr, weight, "data", replacement)

    def make_state(self, labels: Collection[str]) -> None:
        for label, optimizer, _, table in self._listed():
            if label in labels:
                # The optimizer completes the state of any table that has some.
                optimizer.state[table] = {"step": 0}


def _plain(array: Any) -> Any:
    """The caller flushes and empties a cached table's cache, once for all its arrays."""
    if isinstance(array, LiveArray) and (kind := array.array) is not None:
        own, names = array.optimizer, (array.name, kind.name)
        read, write = partial(own._read_state, *names), partial(own._write_state, *names)
        return RowState(read, write, kind.shape_for((0, array.table.width))[1:])
    return array._plain() if isinstance(array, HostView) else array


def _read(state: State, group: Group) -> Counters:
    return Counters(int(state.get("step", 0)), int(group["seed"]))


def _write(state: State, group: Group, counters: Counters) -> None:
    if state:
        state["step"].fill_(counters.step)
        # What waits for other ids is of the run that the file replaces.
        free_waiting(state)
    group["seed"] = counters.seed


def _tables_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """A model's tables under their keys in its state dict, and the other names of each."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and "weight" not in module._parameters
        ):
            raise TypeError(
                f"the weight of module {name!r} is computed, as by a parametrization, so it is no "
                "table; save the model's state_dict"
            )
    # A tied table has several keys. It is saved under the first that is an embedding module's.
    keys: dict[Tensor, list[str]] = {}
    others: dict[Tensor, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for key, table in module.named_parameters(prefix, recurse=False):
            is_table = (is_embedding and table is module.weight) or shard_of(table)
            (keys if is_table else others).setdefault(table, []).append(key)
    keys |= {table: [] for table in others if table not in keys and fused_of(table)}
    if not keys:
        raise ValueError(f"the {type(model).__name__} holds no embedding table")
    _leave_out_wrappers(model, keys, others)
    # A file from a lone array or a `TableSet` has the bare names.
    collection = getattr(model, "_cuembed_twin", model)
    bare = collection._tables_by_name() if hasattr(collection, "_tables_by_name") else {}
    if isinstance(model, nn.Embedding | nn.EmbeddingBag):
        bare = {"table": model.weight}
    for name, table in bare.items():
        others.setdefault(table, []).append(name)
    names = {table: own + others.get(table, []) for table, own in keys.items()}
    return {own[0]: table for table, own in names.items()}, {n[0]: n[1:] for n in names.values()}


def _leave_out_wrappers(model: nn.Module, *found: dict[Tensor, list[str]]) -> None:
    """A wrapper has its module under a private name, which its state dict may leave out."""
    if not any("._" in f".{key}" for each in found for keys in each.values() for key in keys):
        return
    stored: dict[int, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        stored.setdefault(id(value), []).append(key)
    for each in found:
        for table, keys in each.items():
            for number, key in enumerate(keys):
                parts = set(key.split("."))
                fitting = [own for own in stored.get(id(table), ()) if parts >= set(own.split("."))]
                # That of torch.compile keeps the name.
                keys[number] = max(fitting, key=len, default=key).replace("_orig_mod.", "")
