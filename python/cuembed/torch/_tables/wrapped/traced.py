"""The wrapped weights that a compiler can trace, and that can be moved, copied and pickled.

A compiled graph carries only plain tensors. So an operator is given each weight's `_inner`, and
their `_kind`s in its argument `kinds`, and makes weights of those again. The ids of
quantized tables that have them follow the last table.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from ... import _private
from ..attached import Attachment, Changes
from .base import WrappedWeight

aten = torch.ops.aten
_PLAIN = "-"
# Ends the kind of a weight that has `_ids`.
WITH_IDS = ":ids"
_classes: dict[str, Any] = {}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
# Equality is left out, since a search in a list of parameters needs it to fall back to identity.
_OPERATORS = ("lt", "le", "gt", "ge", *(s + name for name in _ARITHMETIC for s in ("", "r", "i")))


class TracedWeight(WrappedWeight):
    """`cls(inner, kind, ids)` makes one. A kind is the `_label`, and settings after colons."""

    _label: ClassVar[str]
    # Follows the refusal of an operation of PyTorch's.
    _advice: ClassVar[str]
    _ids: Tensor | None = None
    # Holds `table` once that is needed. Aliases share it, since its map of ids may be large.
    _made: list[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _classes[cls._label] = cls

    def _converted(self, device: torch.device, dtype: torch.dtype) -> "TracedWeight":
        """A copy on that device, whose lookups give that type."""
        raise NotImplementedError

    def _alias(self) -> "TracedWeight":
        alias = type(self)(self._inner, self._kind, self._ids)
        alias._made = self._made
        return alias

    def _make_table(self) -> Any:
        raise NotImplementedError

    @property
    def table(self) -> Any:
        if not self._made:
            self._made.append(self._make_table())
        return self._made[0]

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["_inner"] if self._ids is None else ["_inner", "_ids"], self._kind

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], kind: str, *_: Any) -> "TracedWeight":
        return cls(tensors["_inner"], kind, tensors.get("_ids"))

    def _stable_hash_for_caching(self) -> str:
        inner = self._inner
        return f"{self._kind} {inner.shape} {inner.stride()} {inner.device} {self.requires_grad}"

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        if (position := tables_position(func)) is not None:
            tables = args[position]
            plain = [own._inner if isinstance(own, TracedWeight) else own for own in tables]
            plain += [own._ids for own in tables if getattr(own, "_ids", None) is not None]
            kinds = " ".join(_kind_in_operator(func, own) for own in tables)
            return func(*args[:position], plain, *args[position + 1 :], kinds=kinds)
        # Without autograd, as in inference mode, these arrive before PyTorch has taken them apart.
        if func.overloadpacket in (aten.to, _private.can_take_data):
            return func.decompose(*args, **options)
        if func is aten._to_copy.default or func is aten.clone.default:
            dtype = options.get("dtype") or args[0].dtype
            if dtype.is_floating_point and dtype.itemsize > 1:
                return args[0]._converted(options.get("device") or args[0].device, dtype)
        cls._refuse(func)

    @classmethod
    def _refuse(cls, operation: object) -> NoReturn:
        raise TypeError(f"{operation} does not take the weight of {cls._noun}; {cls._advice}")

    def _applied(self, fn: Callable[[Tensor], Tensor]) -> "TracedWeight":
        """The parameter after `module.to()`. If possible it is this one, so that ties hold."""
        with torch.no_grad():
            moved: Any = fn(self)
        if moved is self:
            return self
        if moved.is_meta != self.is_meta:
            return nn.Parameter(moved, self.requires_grad)
        self.data = moved
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if type(other) is not type(self):
            raise TypeError(
                f"{self._noun} cannot take other data; assign a new weight to the module"
            )
        Tensor.data.__set__(self, other)
        for name in ("_inner", "_kind", "_ids", "_format", "_has_raw_ids", "_made"):
            setattr(self, name, getattr(other, name))
        Changes.count += 1

    def tolist(self) -> NoReturn:
        raise TypeError(f"the weight of {self._noun} has no numbers of its own; {self._advice}")

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return restored(self.detach().clone(), isinstance(self, nn.Parameter), self.requires_grad)

    def __repr__(self) -> str:
        if self.is_meta or _private.is_fake(self):
            return f"<weight of {self._noun}, {self._kind}>"
        return super().__repr__()


# PyTorch's operators turn a TypeError into NotImplemented, which would lose the advice.
for _name in _OPERATORS:
    setattr(TracedWeight, f"__{_name}__", lambda self, _, name=f"__{_name}__": self._refuse(name))


def restored(weight: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    """Pickles name this function."""
    return nn.Parameter(weight, requires_grad) if is_parameter else weight


@cache
def tables_position(func: Any) -> int | None:
    """Where an operator has its tables, if it is one that takes wrapped ones."""
    names = [argument.name for argument in func._schema.arguments]
    return names.index("tables") if func.namespace == "cuembed" and "kinds" in names else None


def _kind_in_operator(func: Any, weight: Tensor) -> str:
    if not isinstance(weight, WrappedWeight):
        return _PLAIN
    if not isinstance(weight, TracedWeight):
        raise TypeError(
            f"{func} does not take {weight._noun}, and neither does an exported program"
        )
    return weight._kind


class _Rewrapped(Attachment):
    """Keeps the weight that an operator has made of a tensor, and so that weight's table sets."""

    def __init__(self, inner: Tensor, kind: str, ids: Tensor | None) -> None:
        # The weight has an alias, since the tensor itself would be freed only as part of a cycle.
        with torch.inference_mode(False):
            self.weight = _classes[kind.partition(":")[0]](inner.detach(), kind, ids)


def rewrapped(tables: Sequence[Tensor], kinds: str) -> list[Tensor]:
    """The weights that an operator's `tables` stand for."""
    each = kinds.split()
    ids = iter(tables[len(each) :])
    return [
        table if kind == _PLAIN else _weight_of(table, kind, ids)
        for table, kind in zip(tables, each, strict=False)
    ]


def _weight_of(inner: Tensor, kind: str, all_ids: Iterator[Tensor]) -> Tensor:
    ids = next(all_ids) if kind.endswith(WITH_IDS) else None
    if type(inner) not in (Tensor, nn.Parameter) or inner.is_meta:
        return _classes[kind.partition(":")[0]](inner, kind, ids)
    known = vars(inner).get("_cuembed_weight")
    weight = known.weight if isinstance(known, _Rewrapped) else None
    if weight is None or weight._kind != kind or not weight._inner.is_set_to(inner):
        known = vars(inner)["_cuembed_weight"] = _Rewrapped(inner, kind, ids)
    return known.weight


def with_rewrapped(weight: TracedWeight) -> list[TracedWeight]:
    """The weight, and those that operators use in its place. One operator may call another."""
    known = vars(weight._inner).get("_cuembed_weight")
    return [weight, *(with_rewrapped(known.weight) if isinstance(known, _Rewrapped) else ())]


def forget_rewrapped(weight: Tensor) -> None:
    """The table sets of an operator's weight would keep other tables' old memory alive."""
    if isinstance(weight, TracedWeight):
        vars(weight._inner).pop("_cuembed_weight", None)
