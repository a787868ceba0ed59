import inspect
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..init import Initializer
from . import _distributed_state_dict, _private
from ._functional import look_up_bags, look_up_rows
from ._fused import distributed_checkpoint
from ._sharding.shard import refuse_shard
from ._tables.attached import Changes, announce_table_leaves
from ._tables.config import draw_seed, initialize, prefer_huge_pages
from ._tables.moves import TableModule
from ._tables.wrapped import WrappedWeight, as_weight, has_raw_ids, is_quantized
from ._tables.wrapped.quantized import note_holder

_WATCHED = {
    *("mode", "sparse", "training", "padding_idx", "max_norm", "scale_grad_by_freq", "_parameters"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}


def _taking_tables(theirs: Any) -> Any:
    """PyTorch's `from_pretrained`, whose table may also be one of cuembed's."""

    @wraps(theirs.__func__)
    def from_pretrained(cls: type, embeddings: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_shard("from_pretrained", embeddings)
        weight = as_weight(embeddings, name="")
        call = inspect.signature(theirs.__func__).bind(cls, weight, *args, **kwargs)
        call.apply_defaults()
        padding_idx = call.arguments["padding_idx"]
        # PyTorch would take a raw id for a row number.
        call.arguments["padding_idx"] = None if has_raw_ids(weight) else padding_idx
        module = theirs.__func__(*call.args)
        if has_raw_ids(weight):
            module.padding_idx = padding_idx
        if is_quantized(weight):
            module.weight.requires_grad_(not call.arguments["freeze"])
        return module

    return classmethod(from_pretrained)


def _as_declared(theirs: Any) -> Any:
    """PyTorch's `reset_parameters`, or for a collection's table its own initializer."""

    @wraps(theirs)
    def reset_parameters(self: Any) -> None:
        if self._cuembed_declared is None:
            prefer_huge_pages(self.weight)
            return theirs(self)
        initializer, name = self._cuembed_declared
        return initialize(self.weight, initializer, draw_seed(), name, self.padding_idx)

    return reset_parameters


class _DropIn(TableModule):
    """What the two modules add to PyTorch's, apart from `forward`."""

    # For a table that a collection has made: its initializer and its name.
    _cuembed_declared: tuple[Initializer, str] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # A collection reads its submodules' settings again only after one has changed.
        if name == "__class__" or (name in _WATCHED and vars(self).get(name, value) is not value):
            Changes.count += 1
        if name == "weight":
            announce_table_leaves(self)
            note_holder(self, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        note_holder(self, self._parameters.get("weight"))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = destination.get(prefix + "weight")
        if isinstance(weight, WrappedWeight) and not keep_vars:
            del destination[prefix + "weight"]
            destination.update({f"{prefix}weight{k}": own for k, own in weight._state().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, *found: Any
    ) -> None:
        """A wrapped table's entries have keys that continue the weight's, as in `weight.int8`."""
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *found)
        (missing, unexpected, errors), key = found, prefix + "weight"
        weight = self._parameters.get("weight")
        own = {k[len(key) :]: given for k, given in state_dict.items() if k.startswith(key + ".")}
        if not own:
            # Callers such as safetensors look for the missing keys among the state dict's.
            if key in missing and isinstance(weight, WrappedWeight) and weight._entries:
                missing.remove(key)
                # A dynamic table's entries would be copies, and it needs only these two.
                names = weight._state() if is_quantized(weight) else (".ids", ".rows")
                missing.extend(key + name for name in names)
            return
        if not isinstance(weight, WrappedWeight) or not weight._entries:
            errors.append(
                f"{key} is a table of floats, but the state dict has {key}{next(iter(own))}; give "
                "the module the kind of table that was saved: a quantized or a dynamic one"
            )
            return
        missing[:] = [other for other in missing if other != key]
        unexpected[:] = [other for other in unexpected if not other.startswith(key + ".")]
        try:
            with torch.no_grad():
                weight._load(own, metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            errors.append(f"{key}: {error}")

    @property
    def qconfig(self) -> Any:
        """The config given for PyTorch's class, as `torch.ao.quantization` ignores subclasses."""
        if "qconfig" in vars(self):
            return vars(self)["qconfig"]
        spec, name = _private.running_qconfig_search() or ({}, "")
        theirs = _THEIRS.get(type(self))
        if theirs not in spec:
            raise AttributeError("qconfig")
        return spec.get(name, spec[theirs])

    @qconfig.setter
    def qconfig(self, qconfig: Any) -> None:
        """Reverts a module that is to be quantized to PyTorch's class, the only one replaced."""
        scheme = getattr(qconfig.weight(), "qscheme", None) if qconfig is not None else None
        if scheme == torch.per_channel_affine_float_qparams and type(self) in _THEIRS:
            if getattr(self, "mode", "sum") != "sum":
                raise ValueError(
                    f"PyTorch's quantized EmbeddingBag only sums, but this one's mode is "
                    f"{self.mode!r}; cuembed.quantize makes a table for every mode"
                )
            self.__class__ = _THEIRS[type(self)]
        self.__dict__["qconfig"] = qconfig

    @qconfig.deleter
    def qconfig(self) -> None:
        self.__dict__.pop("qconfig", None)


class Embedding(nn.Embedding, _DropIn):
    """`torch.nn.Embedding`, computed by `cuembed.torch.embedding`.

    Its `from_pretrained` also takes a `CachedTable`, a `DynamicTable` or a `QuantizedTable`.
    """

    from_pretrained = _taking_tables(nn.Embedding.from_pretrained)
    reset_parameters = _as_declared(nn.Embedding.reset_parameters)

    def forward(self, input: Tensor) -> Tensor:
        """Returns a row for each id, in the shape of `input` with one more dimension."""
        return look_up_rows(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
            training=self.training,
        )


class EmbeddingBag(nn.EmbeddingBag, _DropIn):
    """`torch.nn.EmbeddingBag`, computed by `cuembed.torch.embedding_bag`.

    Its `from_pretrained` also takes a `CachedTable`, a `DynamicTable` or a `QuantizedTable`.
    """

    from_pretrained = _taking_tables(nn.EmbeddingBag.from_pretrained)
    reset_parameters = _as_declared(nn.EmbeddingBag.reset_parameters)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        _mode: str | None = None,
    ) -> Tensor:
        """Returns a row for each bag. Only a collection passes `_mode`, for a feature's own."""
        return look_up_bags(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            _mode or self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
            training=self.training,
        )


_THEIRS: dict[type, Any] = {Embedding: nn.Embedding, EmbeddingBag: nn.EmbeddingBag}

_distributed_state_dict.install()
distributed_checkpoint.install()
