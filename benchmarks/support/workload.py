"""Random inputs for a case, made on the device that runs it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import Case


@dataclass(frozen=True)
class Workload:
    case: Case
    table: Tensor
    indices: Tensor  # flat
    offsets: Tensor  # batch + 1, for fixed bags too
    weights: Tensor | None
    grad_output: Tensor
    distinct_rows: int

    @property
    def nnz(self) -> int:
        return self.indices.numel()

    def least_bytes(self) -> int:
        """What a forward or a backward must move: each distinct row, output row and index once."""
        row_bytes = self.case.width * self.table.element_size()
        return (self.distinct_rows + self.case.batch) * row_bytes + self.indices.nbytes


def joined_offsets(works: list[Workload]) -> Tensor:
    """The offsets of a set's batch, in which these features' indices follow each other."""
    lengths = torch.cat([work.offsets.diff() for work in works])
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def raw(numbers: Tensor) -> Tensor:
    """Scatters int64 numbers over all 64-bit ids. The factor is odd, so they stay distinct."""
    return numbers * -0x61C8864680B583EB


def power_law_ranks(case: Case, count: int, device: torch.device) -> Tensor:
    g = 1 - case.alpha
    u = torch.rand(count, dtype=torch.float64, device=device)
    ranks = ((u * ((case.rows + 1) ** g - 1) + 1) ** (1 / g)).floor().long() - 1
    return ranks.clamp_(0, case.rows - 1)


def ranks_without_repeats(case: Case, hotness: int, device: torch.device) -> Tensor:
    ranks = power_law_ranks(case, case.batch * hotness, device).view(case.batch, hotness)
    unsettled = torch.arange(case.batch, device=device)
    while unsettled.numel() > 0:
        bags = ranks[unsettled]
        ordered, places = bags.sort(dim=1, stable=True)
        repeats = torch.zeros_like(bags, dtype=torch.bool)
        repeats.scatter_(1, places[:, 1:], ordered[:, 1:] == ordered[:, :-1])
        bags[repeats] = power_law_ranks(case, int(repeats.sum()), device)
        ranks[unsettled] = bags
        unsettled = unsettled[repeats.any(dim=1)]
    return ranks.view(-1)


def rows_of_ranks(case: Case, ranks: Tensor) -> Tensor:
    if case.oddity == "unshuffled":
        return ranks
    rows = torch.randperm(case.rows, device=ranks.device)[ranks]
    if case.oddity == "equal":
        return rows.fill_(case.rows // 2)
    return rows.sort().values if case.oddity == "sorted" else rows


def ragged_lengths(case: Case, device: torch.device) -> Tensor:
    lengths = (torch.randn(case.batch, device=device) * 1.5 + 2.5).exp().clamp(max=8192).long()
    if case.oddity == "mostly-empty":
        return lengths * (torch.rand(case.batch, device=device) < 0.01)
    if case.oddity == "giant-bag":
        lengths.fill_(1)[case.batch // 2] = 15 * case.batch
    return lengths


def fill_uniform(array: Tensor, low: float) -> Tensor:
    """PyTorch's CPU generator is serial, so each piece of a large array gets one of its own."""
    if array.is_cuda:
        return array.uniform_(low, 1)
    pieces = array.view(-1).split(1 << 22)
    seeds = torch.randint(1 << 31, (len(pieces),)).tolist()

    def fill(piece: Tensor, seed: int) -> None:
        piece.uniform_(low, 1, generator=torch.Generator().manual_seed(seed))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, pieces, seeds))
    return array


def make_workload(case: Case, device: torch.device) -> Workload:
    def uniform(low: float, *shape: int) -> Tensor:
        return fill_uniform(torch.empty(shape, dtype=case.dtype, device=device), low)

    if case.hotness is None:
        lengths = ragged_lengths(case, device)
        ranks = power_law_ranks(case, int(lengths.sum()), device)
    else:
        lengths = torch.full((case.batch,), case.hotness, device=device)
        ranks = ranks_without_repeats(case, case.hotness, device)
    indices = rows_of_ranks(case, ranks).to(case.index_dtype)
    return Workload(
        case,
        table=uniform(-1, case.rows, case.width),
        indices=indices,
        offsets=torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(case.index_dtype),
        weights=uniform(0, indices.numel()) if case.hotness is None else None,
        grad_output=uniform(-1, case.batch, case.width),
        distinct_rows=torch.unique(indices).numel(),
    )
