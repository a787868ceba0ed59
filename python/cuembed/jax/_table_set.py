"""Many tables as one pytree, with one lookup for all their features."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import jax

from .._tables.set_arguments import read_set
from .._types import Array, ArrayLike, Mode, PerTable
from ._arguments import MODES, Bags, Options, SetLayout, read_bags, read_table
from ._lookup import look_up


class _Static(NamedTuple):
    # In the order of their declaration, which is that of the leaves.
    names: tuple[str, ...]
    # It numbers the tables in the order of `_by_name`.
    layout: SetLayout
    # Inside `value_and_grad`, what records the set's lookup.
    recorder: Any = None


def _name_key(name: str) -> tuple[float, str]:
    """Sorts numbers first and by value, so that the items of a list keep their order."""
    return len(name) if name.isdecimal() else math.inf, name


@jax.tree_util.register_pytree_with_keys_class
class TableSet:
    """`cuembed.TableSet` as a pytree, whose leaves are the tables. All else is static.

    The optimizers of `cuembed.jax.optim` take one in place of a table. A table that several
    features share then gets one update, with the sum of their gradients.

    Args:
        tables: A list, or a `{name: table}` dict, whose order is kept. Their float types may
            differ; the output is then float32, or float64 if a table is. With a
            `cuembed.QuantizedTable` among them, the set has no gradient or transpose.
        mode: One for all features, or one for each. `"concat"` is for all or none, and needs tables
            of one width.
        features: The table of each feature, by its index or its name. By default one for each.
        padding_idx: Each table's own index that is absent from its bags, in a list or by name.
    """

    __slots__ = ("_arrays", "_static")

    def __init__(
        self,
        tables: PerTable[Array],
        *,
        mode: Mode | Sequence[Mode],
        features: Iterable[SupportsIndex | str] | None = None,
        padding_idx: PerTable[SupportsIndex | None] | None = None,
    ) -> None:
        named, pairs, padding = read_set(tables, mode, features, padding_idx)
        modes = [own for _, own in pairs]
        if not pairs:
            raise ValueError("TableSet: features is empty, expected 1 or more")
        if unknown := [each for each in modes if each not in MODES]:
            raise ValueError(f"TableSet: mode is {unknown[0]!r}, expected one of {MODES}")
        names, padding = tuple(named), padding or [None] * len(named)
        order = sorted(range(len(names)), key=lambda number: _name_key(names[number]))
        layout = SetLayout(
            tuple((order.index(number), own) for number, own in pairs),
            tuple(padding[number] for number in order),
        )
        self._arrays, self._static = tuple(named.values()), _Static(names, layout)
        self._arrays = self._with_tables(self._checked("TableSet"))._arrays
        widths = {self._arrays[number].shape[1] for number, _ in pairs}
        if "concat" in modes and (len(set(modes)) > 1 or len(widths) > 1):
            raise ValueError(
                "TableSet: mode concat gives a row for each index, so all features have it or "
                "none, and their tables have one width"
            )

    @property
    def tables(self) -> dict[str, Array]:
        """The tables by name, in order. Those of a list are named `"0"`, `"1"`, ..."""
        return dict(zip(self._static.names, self._arrays, strict=True))

    def forward(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        padding_idx: SupportsIndex | None = None,
        partial: bool = False,
        return_transpose: bool = False,
    ) -> Any:
        """Looks up and pools every feature's bags, in one custom call.

        The keywords, the gradients and the errors are those of `embedding_bag`.

        Args:
            indices: Feature-major: `[features, batch, hotness]` or `[features * batch, hotness]`,
                or `[nnz]` with `offsets`.
            offsets: `[features * batch + 1]`.

        Returns:
            `[batch, sum of the features' widths]`, with the features side by side, or
            `[nnz, width]` for `"concat"`. With `return_transpose`, that and a `Transposed`.
        """
        layout, recorder = self._static.layout, self._static.recorder
        bags, options = read_bags(indices, offsets, layout, weights, padding_idx, partial)
        options = options._replace(is_training=bool(return_transpose))
        return recorder.look_up(self, bags, options) if recorder else self._look_up(bags, options)

    def _look_up(self, bags: Bags, options: Options) -> Any:
        return look_up(tuple(self._checked("forward").values()), bags, options)

    def _by_name(self) -> dict[str, Array]:
        """The tables as the kernels get them, sorted by name.

        An optimizer's state is one flat array in this order, and a checkpoint restores the tables
        by name. In the order of their declaration, the state could reach another table's rows.
        """
        return dict(sorted(self.tables.items(), key=lambda item: _name_key(item[0])))

    def _checked(self, operation: str) -> dict[str, Array]:
        """`_by_name`, for a call. A tree map may have put anything in the place of the tables."""
        return {n: read_table(f"{operation}: {n!r}", own) for n, own in self._by_name().items()}

    def _with_tables(self, tables: Mapping[str, Array], recorder: Any = None) -> "TableSet":
        static = self._static._replace(recorder=recorder)
        return self.tree_unflatten(static, [tables[name] for name in static.names])

    def _with_features_of(self, other: "TableSet") -> "TableSet":
        """`other` has the same tables, and other features, modes or padding."""
        return self.tree_unflatten(self._static._replace(layout=other._static.layout), self._arrays)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], _Static]:
        keys = map(jax.tree_util.DictKey, self._static.names)
        return list(zip(keys, self._arrays, strict=True)), self._static

    def tree_flatten(self) -> tuple[tuple[Array, ...], _Static]:
        return self._arrays, self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, arrays: Iterable[Array]) -> "TableSet":
        made = object.__new__(cls)
        made._arrays, made._static = tuple(arrays), static
        return made

    def __repr__(self) -> str:
        return f"<cuembed.jax.TableSet of {len(self._arrays)} tables>"


def is_table_set(node: object) -> bool:
    return isinstance(node, TableSet)


def find_sets(tree: Any) -> list[tuple[tuple[str, ...], int, TableSet]]:
    """Each table set in a pytree, after its path and its position among the sets and other leaves.

    They are sorted by path, since their states are a tuple in this order, and the fields of a
    dataclass or an `OrderedDict` may be declared in another one when a run resumes.
    """
    found = [
        (tuple(jax.tree_util.keystr((key,), simple=True) for key in path), position, node)
        for position, (path, node) in enumerate(jax.tree.leaves_with_path(tree, is_table_set))
        if is_table_set(node)
    ]
    return sorted(found, key=lambda each: list(map(_name_key, each[0])))


def split_sets(tree: Any) -> tuple[list[TableSet], Any]:
    """The table sets in the order of `find_sets`, and the tree with None in their places."""
    sets = [own for *_, own in find_sets(tree)]
    return sets, jax.tree.map(lambda x: None if is_table_set(x) else x, tree, is_leaf=is_table_set)


def join_sets(like: Any, sets: Iterable[Any], rest: Any) -> Any:
    """The inverse of `split_sets(like)`. Anything may stand for a set."""
    structure, others = jax.tree.structure(like, is_table_set), iter(jax.tree.leaves(rest))
    ours = {position: own for (_, position, _), own in zip(find_sets(like), sets, strict=True)}
    positions = range(structure.num_leaves)
    return structure.unflatten([ours[i] if i in ours else next(others) for i in positions])
