"""A fused optimizer's state dict: PyTorch's, and the names of its tables.

The state is keyed by position, so that PyTorch's optimizers and earlier checkpoints agree with it.
`"tables"` is `{position: {name: [rows, width]}}`. A name is a key there because the keys are all
that `torch.distributed.checkpoint` knows before it loads; see `distributed_checkpoint.py`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..._optim.rules import Rule
from .._sharding.hashed import HashRange, arrays_for
from .._sharding.resharding import resharded
from .._sharding.shard import shard_of
from .._tables.host_view import alone
from .._tables.sets import collections_of
from .._tables.wrapped import DynamicWeight
from . import torchrec_state
from .by_id import copied
from .names import Names, match, stored_names
from .updates import State, state_arrays

Group = dict[str, Any]


def _parameter_names(groups: Sequence[Group]) -> Names:
    """The names that the optimizer has if it was given `named_parameters()`."""
    return [
        n for group in groups for n in group.get("param_names") or [None] * len(group["params"])
    ]


def _collection_names(optimizer: Any) -> Names:
    tables = optimizer._tables()
    in_collections = {
        table: name
        for collection in collections_of(set(tables))
        for name, table in collection._tables_by_name().items()
    }
    return [in_collections.get(table) for table in tables]


def _names(optimizer: Any) -> Names:
    """A table's name in its collection or, failing that, its parameter's."""
    names = _collection_names(optimizer)
    counts = Counter(names)
    others = _parameter_names(optimizer.param_groups)
    return [n if n and counts[n] == 1 else other for n, other in zip(names, others, strict=True)]


def describe(optimizer: Any, saved: dict[str, Any]) -> None:
    """Adds the tables' names to the base class's state dict, and shows shards as whole tables."""
    names, tables = iter(_names(optimizer)), {}
    for group, keys in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for table, key in zip(group["params"], keys["params"], strict=True):
            state = {
                name: _unaliased(name, own) for name, own in saved["state"].pop(key, {}).items()
            }
            shape = list(table.shape)
            if shard := shard_of(table):
                empty = {
                    name: table.new_empty(size, dtype=torch.float32)
                    for name, size in _shapes(table.shape, optimizer._rule(group)).items()
                    if not shard.is_held
                }
                state = shard.whole_state(state or empty)
                shape = shard.whole_shape()
            if state:
                saved["state"][key] = state
            if name := next(names):
                tables[key] = {name: shape}
    if tables:
        saved["tables"] = tables


def _unaliased(name: str, own: Any) -> Any:
    """A table set's state shares its buffers, but a state dict's must not."""
    if not isinstance(own, Tensor):
        return copied(own)
    return own.clone() if name == "step" else alone(own)


def read(optimizer: Any, given: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, State]]:
    """The parameter groups in the optimizer's own order, and each table's checked state."""
    if torchrec_state.is_from_torchrec(given):
        given = _from_torchrec(optimizer, given)
    own_groups, tables = optimizer.param_groups, optimizer._tables()
    # Loading adds an option of PyTorch's to the defaults, which other checkpoints would then lack.
    defaults = {key: value for key, value in optimizer.defaults.items() if key != "differentiable"}
    saved = [defaults | group for group in given["param_groups"]]
    keys = [(key, group) for group in saved for key in group["params"]]
    if len(saved) != len(own_groups) or len(keys) != len(tables):
        # The base class raises the error for this mismatch.
        return saved, {}
    sources = iter(_sources(optimizer, given, [key for key, _ in keys]))
    groups, found, rules = [], {}, {}
    for number, own in enumerate(own_groups):
        members = [keys[next(sources)] for _ in own["params"]]
        group = members[0][1] if members else saved[number]
        if len(group["params"]) != len(members) or any(its is not group for _, its in members):
            raise ValueError(
                "load_state_dict: the loaded state has its tables in other parameter groups, or "
                "one that doesn't match the size of the optimizer's"
            )
        rule = optimizer._check_group(group)
        groups.append(group | {k: own[k] for k in ["param_names"] if k in own})
        for table, (key, _) in zip(own["params"], members, strict=True):
            # A distributed checkpoint that was converted to one file has strings for keys.
            if state := given["state"].get(key) or given["state"].get(str(key)):
                found[table], rules[table] = state, rule
    shards = {table: shard for table in found if (shard := shard_of(table))}
    each = resharded([(shard, found[table]) for table, shard in shards.items()])
    found.update(zip(shards, each, strict=True))
    states = {}
    for table, state in found.items():
        if table in shards:
            state = shards[table].own_state(state)
        elif isinstance(table, DynamicWeight):
            arrays = {name: own for name, own in state.items() if name != "step"}
            state = {"step": state.get("step", 0)} | arrays_for(HashRange(), arrays)
        if state:
            states[table] = _checked(optimizer, table, rules[table], state)
    return groups, _unshared(optimizer, states)


def _from_torchrec(optimizer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with those sums, and with the options that the optimizer has now."""
    names = _parameter_names(optimizer.param_groups), _collection_names(optimizer)
    sums, numbers = torchrec_state.row_sums(given, optimizer._rule_name, *names), count()
    groups = [
        {name: own for name, own in group.items() if name != "param_names"}
        | {"params": [next(numbers) for _ in group["params"]]}
        for group in optimizer.param_groups
    ]
    return {"state": {i: {"row_sum": own} for i, own in sums.items()}, "param_groups": groups}


def _sources(optimizer: Any, given: Mapping[str, Any], keys: list[Any]) -> Sequence[int]:
    """For each of the optimizer's tables, the position of its state in `given`."""
    # set_state_dict has matched them already, and keys them by name.
    if any(isinstance(key, str) for key in keys):
        return range(len(keys))
    if "tables" in given:
        return match(_names(optimizer), stored_names(given["tables"], len(keys)))
    return match(*map(_parameter_names, (optimizer.param_groups, given["param_groups"])))


def _checked(optimizer: Any, table: Tensor, rule: Rule, state: Mapping[str, Any]) -> State:
    if rule.name == "RowwiseAdagrad" and getattr(state.get("sum"), "shape", ())[1:] == (1,):
        # TorchRec's RowWiseAdagrad keeps the sums as a column.
        state = {"row_sum": state["sum"][:, 0], "step": state.get("step", 0)}
    found = {
        key: tuple(own.shape) for key, own in state.items() if key != "step" and own is not None
    }
    # SGD has a buffer only once it has had a momentum, and keeps it while the momentum is 0.
    optional = ["momentum_buffer"] if rule.name == "SGD" else []
    size, expected = tuple(table.shape), _shapes(table.shape, rule)
    if isinstance(table, DynamicWeight) and found:
        size = math.prod(found.get("ids", [0])), size[1]
        expected = {"ids": size[:1]} | _shapes(size, rule)
    shapes = {name: shape for name, shape in expected.items() if name not in optional}
    shapes |= {name: size for name in optional if name in found}
    if found != shapes:
        raise ValueError(
            f"load_state_dict: a table's state is {found}, but "
            f"{type(optimizer).__name__} expects {expected}"
        )
    return {name: state[name] for name in shapes} | {"step": int(state.get("step", 0))}


def _unshared(optimizer: Any, states: dict[Tensor, State]) -> dict[Tensor, State]:
    """Copies a tensor that is another table's live state, which loading is about to overwrite."""
    holders = {
        own.data_ptr(): table
        for table, state in optimizer.state.items()
        for own in state.values()
        if isinstance(own, Tensor) and own.dim()
    }
    for table, state in states.items():
        for name, own in state.items():
            is_dense = isinstance(own, Tensor) and not own.is_sparse
            if is_dense and holders.get(own.data_ptr(), table) is not table:
                state[name] = own.clone()
    return states


def _shapes(shape: Any, rule: Rule) -> dict[str, tuple[int, ...]]:
    return {name: array.shape_for(shape) for name, array in state_arrays(rule).items()}
