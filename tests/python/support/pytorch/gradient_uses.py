"""What users do with the gradient of a table of 6 x 3, or of more rows."""

import copy

import torch


def on(grad, values):
    return torch.tensor(values, device=grad.device)


# These must not make a dense copy.
SPARSE_READS = {
    "isnan": lambda g: g.isnan().any(),
    "isfinite": lambda g: g.isfinite().all(),
    "largest": lambda g: g.abs().max(),
    "least": lambda g: (g + 1).min(),
    "amax": lambda g: (-g.abs() - 1).amax(0),
    "mean": lambda g: g.mean(),
    "column means": lambda g: g.exp().mean(0, keepdim=True),
    "zeros": lambda g: (g == 0).sum(),
    "nonzeros": lambda g: g.count_nonzero(),
    "squares": lambda g: (g * g).sum(),
    "two results": lambda g: (g.abs() + g.float().clone()).sum(),
    "by a row": lambda g: (g * on(g, [1.0, 2, 3])).sum(0),
    "by a tensor": lambda g: (g / on(g, 2.0) - on(g, 1.0)).sum(),
    "norm": lambda g: g.norm(),
    "1-norm": lambda g: g.data.norm(1),
    "inf-norm": lambda g: torch.linalg.vector_norm(g.detach(), float("inf")),
    "row norms": lambda g: g.norm(dim=1),
    "row maxima": lambda g: g.max(1).values,
    "std": lambda g: g.std(),
    "var": lambda g: g.var(0, correction=0),
    "where": lambda g: torch.where(g > 0, g, -1.0).sum(),
    "row": lambda g: g[4].sum(),
    "last row": lambda g: g[-1].clone(),
    "slice": lambda g: g[1:5:3] + 0,
    "rows": lambda g: g[on(g, [[4, 0], [-5, 4]])],
    "select": lambda g: g.index_select(0, on(g, [4, 3])),
    "element": lambda g: on(g, g[1, 2].item()),
    "double": lambda g: g.double().sum(),
    "host": lambda g: g.cpu().sum(),
    "copy": lambda g: copy.deepcopy(g).sum(),
}
READS = SPARSE_READS | {
    "itself": lambda g: g,
    "dense": lambda g: g.to_dense(),
    "flat": lambda g: g.flatten().cumsum(0),
    "column": lambda g: g[:, 1] * 1,
    "product": lambda g: g.T @ g,
    "halves": lambda g: torch.cat(g.chunk(2, 0)[::-1]),
    "mask": lambda g: g[g > 0],
    "list": lambda g: on(g, g.tolist()),
    "numpy": lambda g: on(g, g.cpu().float().numpy()),
    "dlpack": lambda g: torch.from_dlpack(g),
    "plus dense": lambda g: g + torch.ones_like(g),
    "equal": lambda g: on(g, [torch.equal(g, g * 1), torch.equal(g, g * 2)]),
    "argmax": lambda g: g.argmax(),
    "sparse": lambda g: g.to_sparse().to_dense(),
}


SPARSE_EDITS = {
    "scale": lambda g: g.mul_(0.5),
    "divide": lambda g: g.data.div_(on(g, 4.0)),
    "clamp": lambda g: g.clamp_(-1, 1),
    "clip": lambda g: torch._foreach_clamp_max_([g], 1.0),
    "sanitize": lambda g: g.nan_to_num_(),
    "sign": lambda g: g.sign_(),
    "by a row": lambda g: g.mul_(on(g, [1.0, 0, 3])),
    "mask": lambda g: g.__setitem__(g > 1, 0),
    "zero a row": lambda g: g.__setitem__(4, 0),
    "zero rows": lambda g: g.index_fill_(0, on(g, [0, 1]), 0),
    "fill a row": lambda g: g[0].fill_(2),
    "fill rows": lambda g: g.__setitem__(on(g, [5, 1]), 3),
    "add to rows": lambda g: g.index_add_(0, on(g, [3, 3]), torch.ones_like(g[:2])),
    "a part of rows": lambda g: g[1:4, 1:].add_(1),
    "itself": lambda g: g.add_(g),
    "copy": lambda g: g.copy_(g * 3),
}
EDITS = SPARSE_EDITS | {
    "shift": lambda g: g.add_(1),
    "decay": lambda g: g.add_(torch.ones_like(g), alpha=0.1),
    "column": lambda g: g[:, 1].fill_(7),
    "flat": lambda g: g.view(-1)[:4].sub_(1),
    "out": lambda g: torch.cumsum(g.to_dense().clone(), 1, out=g),
}
