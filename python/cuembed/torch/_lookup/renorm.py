"""`max_norm`: shortens the rows that a batch names, in place."""

import torch
from torch import Tensor


def renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    if len(table) == 0 or indices.numel() == 0:
        return
    # PyTorch would wrap a bad index or trap on it, so a good one stands in. The lookup reports it.
    rows = indices.reshape(-1).long()
    is_good = (rows >= 0) & (rows < len(table))
    stand_in = rows.where(is_good, 0).max()
    torch.embedding_renorm_(table, rows.where(is_good, stand_in), max_norm, norm_type)


renorm_operator = torch.library.custom_op("cuembed::renorm_", renorm, mutates_args=["table"])
