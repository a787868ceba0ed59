"""The Linen module of `cuembed.jax.flax`, and how Flax serializes a table set."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from flax import linen, serialization

from ..._arguments import name_difference
from ..._types import Array, ArrayLike
from .._arguments import read_floats, read_indices
from .._table_set import TableSet

_NAME = "EmbeddingBagCollection"


def _uniform_by_rows(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    limit = max(shape[0], 1) ** -0.5
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit).astype(dtype)


class EmbeddingBagCollection(linen.Module):
    """Many tables behind named features. Its one parameter, `table_set`, is a `TableSet`.

    Attributes:
        tables: `(rows, width)` for each name.
        mode: `"sum"`, `"mean"` or `"max"`, for all features or as a dict by feature. Or `"concat"`,
            which pools nothing and needs tables of one width.
        features: The table of each feature. By default each table is a feature of its own name.
        padding_idx: The id that is absent from the bags, for all tables or as a dict by table.
        embedding_init: A JAX initializer. By default uniform within 1/sqrt(rows).
        param_dtype: The tables' type.
    """

    tables: Mapping[str, tuple[int, int]]
    mode: Any
    features: Mapping[str, str] | None = None
    padding_idx: int | Mapping[str, int] | None = None
    embedding_init: Callable[..., Array] = _uniform_by_rows
    param_dtype: Any = jnp.float32

    def setup(self) -> None:
        # Flax compares the shapes of a stored set with those of a new one by their positions.
        given = linen.meta.unbox(self.get_variable("params", "table_set"))
        names = tuple(self.tables if given is None else given.tables)
        if difference := name_difference(names, self.tables):
            raise ValueError(f"{_NAME}: the parameter holds other tables: {difference}")
        stored = self.param("table_set", self._new_set, names)
        # The parameters may be those of a module with other features, as one for serving has.
        self.table_set = stored._with_features_of(self._set_of(stored.tables))

    def __call__(
        self, ids: Mapping[str, ArrayLike], weights: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, Array]:
        """Looks all features up at once. For ragged bags, call `table_set.forward`.

        Args:
            ids: For each feature, `[batch]` or `[batch, hotness]`; for `"concat"`, any shape. Other
                keys are ignored.
            weights: For some features, a weight for each id.

        Returns:
            For each feature, `[batch, width]`; for `"concat"`, a row for each id.
        """
        features = self._features()
        if lacking := [name for name in features if name not in ids]:
            raise ValueError(f"{_NAME}: ids lacks the feature {lacking[0]!r}")
        own = {name: read_indices(_NAME, f"feature {name!r}", ids[name]) for name in features}
        is_pooled = self.mode != "concat"
        out = self.table_set.forward(
            jnp.concatenate([each.ravel() for each in own.values()]),
            _offsets(own, is_pooled),
            weights=_joined_weights(own, weights) if weights else None,
        )
        if is_pooled:
            ends = list(accumulate(self.tables[table][1] for table in features.values()))
            return dict(zip(features, jnp.split(out, ends[:-1], axis=1), strict=True))
        parts = jnp.split(out, list(accumulate(each.size for each in own.values()))[:-1])
        return {
            name: part.reshape(*own[name].shape, out.shape[1])
            for name, part in zip(own, parts, strict=True)
        }

    @linen.nowrap
    def _features(self) -> Mapping[str, str]:
        return {name: name for name in self.tables} if self.features is None else self.features

    @linen.nowrap
    def _new_set(self, key: Array, names: Sequence[str]) -> TableSet:
        keys = jax.random.split(key, len(names))
        tables = {
            name: self.embedding_init(own, tuple(self.tables[name]), self.param_dtype)
            for name, own in zip(names, keys, strict=True)
        }
        return self._set_of(tables)

    @linen.nowrap
    def _set_of(self, tables: Mapping[str, Array]) -> TableSet:
        features, mode, padding = self._features(), self.mode, self.padding_idx
        if isinstance(mode, Mapping):
            if difference := name_difference(mode, features):
                raise ValueError(f"{_NAME}: mode must name every feature: {difference}")
            mode = [mode[name] for name in features]
        each = padding if isinstance(padding, Mapping) else [padding] * len(tables)
        return TableSet(tables, mode=mode, features=list(features.values()), padding_idx=each)


def _offsets(ids: Mapping[str, Array], is_pooled: bool) -> Array:
    """Without pooling, all of a feature's ids are one bag."""
    sizes = [each.size for each in ids.values()]
    starts = list(accumulate(sizes, initial=0))
    if not is_pooled:
        return np.array(starts)
    batch = next(iter(ids.values())).shape[:1]
    for name, each in ids.items():
        if each.ndim not in (1, 2) or each.shape[:1] != batch:
            raise ValueError(
                f"{_NAME}: feature {name!r} has shape {each.shape}, expected (batch,) or "
                "(batch, hotness), with the first feature's batch"
            )
    hotness = jnp.array([size // max(batch[0], 1) for size in sizes])
    firsts = jnp.array(starts[:-1])[:, None] + hotness[:, None] * jnp.arange(batch[0])
    return jnp.append(firsts, starts[-1])


def _joined_weights(ids: Mapping[str, Array], weights: Mapping[str, ArrayLike]) -> Array:
    if unknown := [name for name in weights if name not in ids]:
        raise ValueError(f"{_NAME}: weights names {unknown[0]!r}, which is not a feature")
    parts = []
    for name, each in ids.items():
        given = weights.get(name)
        subject = f"weights[{name!r}]"
        part = jnp.ones(each.shape) if given is None else read_floats(_NAME, subject, given)
        if part.shape != each.shape:
            raise ValueError(f"{_NAME}: {subject} has shape {part.shape}, expected {each.shape}")
        parts.append(part.ravel())
    return jnp.concatenate(parts)


def _restore(like: TableSet, stored: Mapping[str, Array]) -> TableSet:
    if difference := name_difference(stored, like.tables):
        raise ValueError(f"the stored table set has other tables: {difference}")
    # Flax also takes this way with every attribute that `setup` sets, so the recorder must stay.
    return like.tree_unflatten(like._static, [stored[name] for name in like.tables])


_register: Any = serialization.register_serialization_state
_register(TableSet, lambda own: own.tables, _restore)
# `Module.tabulate` prints the parameters as YAML, which Flax itself requires.
yaml.SafeDumper.add_representer(TableSet, lambda dumper, own: dumper.represent_dict(own.tables))
