"""One rank's shard of a table, and how checkpoints see the whole table through it."""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._optim.rules import Rule
from ...init import Initializer
from .._tables.attached import Attachment
from .._tables.config import config_of, prefer_huge_pages
from .._tables.host_view import alone
from .._tables.moves import TableModule
from .peers import Peers
from .placement import Table

# A new column-wise table is drawn in blocks of about this many numbers.
_BLOCK = 2**20
# Setting these options of `nn.EmbeddingBag` would have no effect, so it is refused.
_SETTINGS = ("max_norm", "mode", "norm_type", "padding_idx", "scale_grad_by_freq", "sparse")


class Shard(Attachment):
    """What a rank holds of a table, maybe nothing. It is kept on the table's parameter."""

    def __init__(self, table: Table, peers: Peers) -> None:
        self.table = table
        self.peers = peers
        held = table.shard_on(peers.rank)
        self.is_held = held is not None
        self.rows, self.columns = held or (range(0), range(table.width))

    def ranks(self) -> Peers | None:
        """The ranks that share the table, or None if every rank holds all of it."""
        is_whole = self.table.placement.kind == "replicated" or self.peers.is_alone()
        return None if is_whole else self.peers

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's view of the table, or of something with a number for each row."""
        ranges = self.rows, self.columns
        return whole[tuple(slice(r.start, r.stop) for r in ranges[: whole.dim()])]

    def draw(self, target: Tensor, initializer: Initializer, seed: int) -> None:
        """Fills `target` with the numbers that it would have in the whole table."""
        fill = partial(initializer.fill, seed=seed, name=self.table.name)
        if len(self.columns) == self.table.width:
            fill(target, first_row=self.rows.start)
            return
        block = max(1, _BLOCK // self.table.width)
        for number, own in enumerate(target.split(block)):
            drawn = fill(own.new_empty(len(own), self.columns.stop), first_row=number * block)
            own.copy_(drawn[:, self.columns.start :])

    def as_whole(self, own: Tensor) -> Tensor:
        """A `DTensor` over `own`, which is the shard, its state or its step count."""
        # async_save fails on a DTensor whose memory starts within its storage.
        return whole_module().of(
            alone(own) if own.storage_offset() else own, self.table, self.peers
        )

    def own_shard(self, given: Tensor) -> Tensor:
        """This rank's shard of a whole tensor, or of one from `as_whole`."""
        whole_shape = (self.table.rows, self.table.width)[: given.dim()]
        if given.shape != whole_shape:
            raise ValueError(
                f"load_state_dict: got shape {tuple(given.shape)} for table {self.table.name!r}, "
                f"expected the whole table's {whole_shape}"
            )
        if not hasattr(given, "to_local"):
            return self.cut(given)
        whole_module().check_is_own(given, self.table, self.peers)
        own = given.to_local()
        return own if self.is_held else own.new_empty(0, self.table.width)

    def whole_shape(self) -> list[int]:
        return [self.table.rows, self.table.width]

    def whole_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The state as `DTensor`s, sorted by name, since all ranks must gather in one order."""
        own = {**state, "step": torch.as_tensor(state.get("step", 0), device=self.peers.device)}
        return {name: self.as_whole(own[name]) for name in sorted(own)}

    def own_state(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        given = {name: value for name, value in state.items() if value is not None}
        own = {name: self.own_shard(torch.as_tensor(value)) for name, value in given.items()}
        return own if self.is_held else {}

    def check_rule(self, rule: Rule) -> None:
        if self.table.cut_axis() == 1 and any(array.is_per_row for array in rule.state_arrays()):
            raise ValueError(
                f"{rule.name}: table {self.table.name!r} is column_wise, but the rule needs whole "
                "rows; use another placement or another optimizer"
            )


def whole_module() -> Any:
    """Imports `whole.py` on demand: DTensor is slow to import, and only checkpoints need it."""
    return importlib.import_module(".whole", __package__)


def shard_of(parameter: Tensor | None) -> Shard | None:
    shard = getattr(parameter, "_cuembed_shard", None)
    return shard if isinstance(shard, Shard) else None


def refuse_shard(operation: str, given: Any) -> None:
    """For a call that would take a shard for its whole table.

    The one owner of a table_wise table refuses too, so that all ranks do the same.
    """
    if (shard := shard_of(given)) is not None and shard.ranks() is not None:
        raise TypeError(
            f"{operation}: this weight is only this rank's shard of table {shard.table.name!r}, "
            f"which is {shard.table.placement.kind}; for the whole table, load a checkpoint into "
            "an unsharded collection"
        )


class ShardedTable(TableModule):
    """Holds a shard as `weight`, which its state dict shows as the whole table."""

    def __init__(
        self, shard: Shard, declared: Any, seed: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._shard = shard
        self._declare(declared, seed)
        shape = len(shard.rows), len(shard.columns)
        self._adopt(torch.empty(shape, device=device, dtype=dtype), True)
        self.reset_parameters()

    def _declare(self, declared: Any, seed: int) -> None:
        config = config_of(self._shard.peers.name, self._shard.table.name, declared)
        self._initializer, self._seed = config._initializer(), seed
        # A given table is kept until it is copied, in a list so that it is no buffer or parameter.
        has_rows = isinstance(declared, Tensor) and not declared.is_meta
        self._sources: list[Any] = [declared.detach()] if has_rows else []

    def reset_parameters(self) -> None:
        """It involves no other rank. A table that was given is copied only the first time."""
        own = self.weight.detach()
        if own.is_meta:
            return
        prefer_huge_pages(own)
        if self._sources:
            own.copy_(self._shard.cut(self._sources.pop()))
        else:
            self._shard.draw(own, self._initializer, self._seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            raise AttributeError(
                f"{self._shard.peers.name}: {name} cannot be set for one of its tables"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a {self._shard.peers.name} cannot be pickled or copied, as this rank holds only its "
            "own shard; save it with torch.distributed.checkpoint.save, or gather the whole tables "
            "with get_model_state_dict and StateDictOptions(full_state_dict=True)"
        )

    def extra_repr(self) -> str:
        table = self._shard.table
        rows = "dynamic" if table.is_dynamic else table.rows
        return f"{rows}, {table.width}, mode={table.mode!r}, {table.placement}"

    def _adopt(self, rows: Tensor, requires_grad: bool) -> None:
        self.weight = nn.Parameter(rows, requires_grad)
        self._mark()

    def _mark(self) -> None:
        self.weight._cuembed_shard = self._shard
        if not self.weight.is_meta:
            self._shard.peers.device = self.weight.device

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # Leaving the meta device makes a new parameter.
        is_own = shard_of(self.weight) is self._shard
        super()._apply(fn, recurse)
        if is_own:
            self._mark()
        return self

    def _check_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        if isinstance(given := state_dict.get(f"{prefix}weight"), Tensor):
            self._shard.own_shard(given)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        destination[f"{prefix}weight"] = self._shard.as_whole(self.weight.detach())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        key = f"{prefix}weight"
        if isinstance(given := state_dict.get(key), Tensor):
            state_dict[key] = own = self._shard.own_shard(given)
            if self.weight.is_meta and metadata.get("assign_to_params_buffers"):
                self._adopt(
                    own.new_empty(own.shape, dtype=self.weight.dtype), self.weight.requires_grad
                )
            self._sources = self._sources if self.weight.is_meta else []
        # A view of a whole table must not take the parameter's place.
        copying = metadata | {"assign_to_params_buffers": False}
        super()._load_from_state_dict(state_dict, prefix, copying, *rest)
