from functools import wraps
from typing import Any

from torch import Tensor, nn

from ._cached import CachedWeight, as_weight
from ._functional import embedding, embedding_bag


def _taking_caches(theirs: Any) -> Any:
    """PyTorch's `from_pretrained`, whose table may also be a `cuembed.CachedTable`."""

    @wraps(theirs.__func__)
    def from_pretrained(cls: type, embeddings: Any, *args: Any, **kwargs: Any) -> Any:
        return theirs.__func__(cls, as_weight(embeddings), *args, **kwargs)

    return classmethod(from_pretrained)


class _SavesCaches(nn.Module):
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = destination.get(prefix + "weight")
        if isinstance(weight, CachedWeight) and not keep_vars:
            destination[prefix + "weight"] = weight._flushed()


class Embedding(nn.Embedding, _SavesCaches):
    """`torch.nn.Embedding`, computed by `cuembed.torch.embedding`."""

    from_pretrained = _taking_caches(nn.Embedding.from_pretrained)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(nn.EmbeddingBag, _SavesCaches):
    """`torch.nn.EmbeddingBag`, computed by `cuembed.torch.embedding_bag`."""

    from_pretrained = _taking_caches(nn.EmbeddingBag.from_pretrained)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
