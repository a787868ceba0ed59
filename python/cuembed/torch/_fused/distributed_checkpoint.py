"""Lets `torch.distributed.checkpoint.load` find all of a fused optimizer's stored state.

That call fills the state dict that it is given, key by key. It ignores what the dict lacks, such as
the state of a table that is frozen now, and knows nothing of tables that were declared in another
order. It also fails if the dict has an option that the checkpoint lacks. It offers no hook that
sees the stored keys, so its default planner is wrapped. The wrapper changes only the state dicts of
our optimizers, and the entries of tables with raw ids, which have the size of the stored ones.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from .._after_import import after_import
from .._sharding.hashed import HashRange
from .names import match, stored_names

# The Adagrads' checkpoints from the first release lack these options.
_LATER_OPTIONS = ("weight_decay", "initial_accumulator_value")
# The key of a table's ids, in a module's state dict or in one table's state.
_IDS = re.compile(r"(.*weight\.)?((?:shard\d+of\d+\.)?ids)")
# An option that only a fused optimizer's table has, in a flat state dict.
_FLAT_TABLE = re.compile(r"param_groups\.(.+)\.stochastic_rounding")


def install() -> None:
    after_import("torch.distributed.checkpoint.default_planner", _wrap_planner)


def _wrap_planner(module: ModuleType) -> None:
    planner = module.DefaultLoadPlanner
    set_up = planner.set_up_planner

    @wraps(set_up)
    def set_up_planner(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if metadata is not None:
            _fit_optimizers(state_dict, "", metadata.state_dict_metadata)
            _resize_by_ids(state_dict, "", metadata.state_dict_metadata)
        set_up(self, state_dict, metadata, *args, **kwargs)
        if metadata is not None:
            _skip_later_options(self.state_dict, metadata.state_dict_metadata)

    planner.set_up_planner = set_up_planner


def _skip_later_options(wanted: MutableMapping[str, Any], stored: Mapping[str, Any]) -> None:
    """`wanted` is the planner's flat copy of the state dict, so these options keep their values."""
    for key in [key for key in wanted if key not in stored]:
        group, _, option = key.rpartition(".")
        if option in _LATER_OPTIONS and f"{group}.stochastic_rounding" in stored:
            del wanted[key]


def _resize_by_ids(given: Any, prefix: str, stored: Mapping[str, Any]) -> None:
    """The entries of a table with raw ids, and those of its state, become the stored ones.

    Of a sharded table, those are the shards that have ids of the one that is being loaded.
    """
    if not isinstance(given, MutableMapping):
        return
    # A dict has one shard of each table, unless it was made from the checkpoint's own keys.
    held: dict[str, list[HashRange]] = defaultdict(list)
    for key, value in given.items():
        _resize_by_ids(value, f"{prefix}{key}.", stored)
        if isinstance(key, str) and (match := _IDS.fullmatch(key)):
            held[match[1] or ""].append(HashRange.read(match[2])[0])
    for owner, ranges in held.items():
        if not owner and f"{prefix}step" not in stored:
            continue
        names = [k.removeprefix(prefix + owner) for k in stored if k.startswith(prefix + owner)]
        shards = {name: HashRange.read(name)[0] for name in names if name != "step"}
        wanted = [
            name
            for name, shard in shards.items()
            if any(shard in own.sources(shard.total) for own in ranges)
        ]
        if any(map(_IDS.fullmatch, wanted)):
            for other in [k for k in given if k.startswith(owner) and k != f"{owner}step"]:
                del given[other]
            given.update({owner + n: _target(None, stored[prefix + owner + n]) for n in wanted})


def _fit_optimizers(given: Any, prefix: str, stored: Mapping[str, Any]) -> None:
    if not isinstance(given, MutableMapping):
        return
    if not _is_ours(given):
        _skip_unstored_flat_state(given, prefix, stored)
        for key, value in given.items():
            _fit_optimizers(value, f"{prefix}{key}.", stored)
    # Without that key, PyTorch reports that the checkpoint has no such optimizer.
    elif f"{prefix}param_groups.0.params" in stored:
        keys = [key for group in given["param_groups"] for key in group["params"]]
        if all(isinstance(key, int) for key in keys):
            _fit(given, _entries(stored, f"{prefix}state."), _entries(stored, f"{prefix}tables."))
        else:
            _skip_unstored_state(given, f"{prefix}state.", stored)


def _is_ours(given: Mapping[str, Any]) -> bool:
    """A `Combined` also has groups of other optimizers, or only those.

    The dict that `dcp_to_torch_save` makes needs no fitting, and has placeholders for its lists.
    """
    groups = given.get("param_groups")
    return (
        isinstance(groups, list)
        and "state" in given
        and all(isinstance(own, Mapping) and isinstance(own.get("params"), list) for own in groups)
        and (any(map(is_fused_group, groups)) or given.get("tables") == {})
    )


def is_fused_group(group: Mapping[str, Any]) -> bool:
    return {"seed", "stochastic_rounding"} <= group.keys()


def _skip_unstored_state(given: Mapping[str, Any], prefix: str, stored: Mapping[str, Any]) -> None:
    """`get_state_dict` makes state even for a parameter that never has a gradient, and so none.

    The first release stored none for such a table either. If the table is to be trained,
    `set_state_dict` still reports that its state is missing.
    """
    names = [key.removeprefix(prefix) for key in stored if key.startswith(prefix)]
    # A parameter's name has dots, and so may those of its state.
    owners = {name[:end] for name in names for end, own in enumerate(name) if own == "."}
    groups = given["param_groups"]
    # `set_state_dict` does not check an empty state, so the planner must report the missing keys.
    if owners.isdisjoint(given["state"]):
        groups = [group for group in groups if not is_fused_group(group)]
    for key in {key for group in groups for key in group["params"]} - owners:
        given["state"].pop(key, None)


def _skip_unstored_flat_state(
    given: MutableMapping[str, Any], prefix: str, stored: Mapping[str, Any]
) -> None:
    """Does the same for the tables of a dict from `flatten_optimizer_state_dict`."""
    keys = [key for key in given if isinstance(key, str)]
    for table in filter(None, map(_FLAT_TABLE.fullmatch, keys)):
        state = f"state.{table[1]}."
        if f"{prefix}{state}step" not in stored:
            for key in [key for key in keys if key.startswith(state)]:
                del given[key]


def _entries(stored: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """Groups the stored keys of the form `<prefix><position>.<name>` by position."""
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, description in stored.items():
        if key.startswith(prefix):
            position, _, name = key.removeprefix(prefix).partition(".")
            entries[position][name] = description
    return entries


def _fit(
    given: MutableMapping[str, Any], states: Mapping[str, Any], tables: Mapping[str, Any]
) -> None:
    """Gives the dict the stored keys, each with the live tensor that it is to be loaded into."""
    if not all(position.isdigit() for position in states):
        return
    count = sum(len(group["params"]) for group in given["param_groups"])
    own, names = stored_names(given.pop("tables", {}), count), stored_names(tables, count)
    given["state"] = {
        source: _fitted(given["state"].get(position, {}), states[str(source)])
        for position, source in enumerate(match(own, names))
        if str(source) in states
    }
    if tables:
        given["tables"] = {key: dict.fromkeys(entry) for key, entry in tables.items()}


def _fitted(live: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    plain = [name for name in stored if not HashRange.read(name)[0].prefix()]
    state = {name: _target(live.get(name), stored[name]) for name in plain}
    # `_resize_by_ids` picks a dynamic table's shards by the key of its ids. A rank that holds none
    # has no such key, and neither has a frozen table that is not sharded.
    if len(plain) < len(stored):
        lacking = [] if hasattr(live.get("step"), "to_local") else ["ids"]
        state |= dict.fromkeys(list(filter(_IDS.fullmatch, live)) or lacking)
    return state


def _target(live: Any, description: Any) -> Any:
    if live is not None or not hasattr(description, "size"):
        return live
    return torch.empty(description.size, dtype=description.properties.dtype, device="cpu")
