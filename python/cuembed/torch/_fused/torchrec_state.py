"""Reads the row-wise Adagrad state of a model that TorchRec has sharded.

Its fused optimizers' state dict has no parameter groups. It is keyed by the parameters' names, and
holds a table's sums as `"<table>.momentum1"`.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .names import Names

_log = logging.getLogger("cuembed")


def is_from_torchrec(given: Mapping[str, Any]) -> bool:
    states = given.get("state", {}).values()
    return any(str(name).endswith(".momentum1") for state in states for name in state)


def row_sums(
    given: Mapping[str, Any], rule_name: str, parameter_names: Names, table_names: Names
) -> dict[int, Tensor]:
    """Each table's sums, by its position. The dict may also have the state of other parameters."""
    if rule_name != "RowwiseAdagrad":
        raise ValueError(
            f"load_state_dict: only RowwiseAdagrad takes the state of TorchRec's fused optimizers, "
            f"not {rule_name}"
        )
    names = list(zip(parameter_names, table_names, strict=True))
    keys = [_key_of(list(given["state"]), *own) for own in names]
    if twice := [key for key, times in Counter(keys).items() if key and times > 1]:
        raise ValueError(
            f"load_state_dict: {twice[0]!r} fits two of the optimizer's tables; give it "
            "named_parameters() to tell them apart"
        )
    if not any(keys):
        raise ValueError(
            f"load_state_dict: none of the optimizer's tables is among {list(given['state'])}; "
            "convert the model first, or give the optimizer named_parameters()"
        )
    sums = {}
    for position, key in enumerate(keys):
        if key is None:
            # TorchRec leaves a table that it replicates to the dense optimizer.
            label = names[position][0] or names[position][1] or position
            _log.warning("TorchRec's state lacks the table %r, whose sums start afresh", label)
            continue
        state = given["state"][key]
        arrays = {name.rpartition(".")[2]: own for name, own in state.items() if name != "step"}
        if set(arrays) not in ({"momentum1"}, {"sum"}):
            raise ValueError(
                f"load_state_dict: {key!r} has the state {list(state)}, which is not that of "
                "row-wise Adagrad"
            )
        sums[position] = _whole(key, *arrays.values())
    return sums


def _key_of(keys: Sequence[str], parameter_name: str | None, table_name: str | None) -> str | None:
    if parameter_name in keys:
        return parameter_name
    endings = tuple(f".{holder}.{table_name}.weight" for holder in ("embedding_bags", "embeddings"))
    found = [key for key in keys if f".{key}".endswith(endings)]
    if len(found) > 1:
        raise ValueError(
            f"load_state_dict: the table {table_name!r} may be any of {found}; give the optimizer "
            "named_parameters() to tell them apart"
        )
    return found[0] if found else None


def _whole(key: str, sums: Any) -> Tensor:
    """Joins the shards of a `ShardedTensor` that this process has all of."""
    if not hasattr(sums, "local_shards"):
        return sums.full_tensor() if hasattr(sums, "full_tensor") else sums
    shards = sorted(sums.local_shards(), key=lambda shard: shard.metadata.shard_offsets)
    if sum(len(shard.tensor) for shard in shards) != sums.size(0):
        raise ValueError(
            f"load_state_dict: other ranks hold parts of the state of {key!r}; gather it first"
        )
    return torch.cat([shard.tensor for shard in shards])
