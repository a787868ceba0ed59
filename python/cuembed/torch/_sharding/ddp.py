"""Keeps `DistributedDataParallel` away from sharded tables.

Its constructor would overwrite every rank's shards with those of rank 0, and a submodule cannot opt
out. But it first registers the model as its submodule, and PyTorch has a hook for that.
"""

from functools import cache

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from .buckets import NAME
from .shard import shard_of


@cache
def watch_for_ddp() -> None:
    register_module_module_registration_hook(_exclude_shards)


def _exclude_shards(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or model is None:
        return
    named = model.named_parameters(remove_duplicate=False)
    shards = {key: parameter for key, parameter in named if shard_of(parameter)}
    if shards and not _private.exclude_from_ddp(parent, shards):
        raise RuntimeError(
            f"DistributedDataParallel has nothing to do for a {NAME}, which averages its own "
            "gradients; wrap only the dense layers"
        )
