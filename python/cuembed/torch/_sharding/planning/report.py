"""A plan and its estimate as text."""

from collections.abc import Sequence
from itertools import groupby

from ..placement import Table
from .costs import Estimate, Model


def describe_tables(tables: Sequence[Table], size: int, model: Model | None = None) -> list[str]:
    """With a model, each table's line ends in its costs."""
    lines = [["table", "rows x width", "placement", "ranks", "exchange"]]
    if model is not None:
        lines[0] += ["MB sent", "owner's ms"]
    for table in tables:
        placement, shape = (
            table.placement,
            f"{'dynamic' if table.is_dynamic else f'{table.rows:,}'} x {table.width}",
        )
        ranks = (
            "all" if placement.ranks == tuple(range(size)) and size > 1 else _runs(placement.ranks)
        )
        line = [table.name, shape, placement.kind, ranks, placement.exchange or ""]
        if model is not None:
            cost = model.cost(table)
            line[-1] += ", summed in each machine" * (cost.channel.way == "relayed")
            line += [
                _megabytes((cost.inside + cost.between) / size),
                _ms(cost.kernels + cost.links),
            ]
        lines.append(line)
    return _aligned(lines)


def describe_memory(sizes: Sequence[int]) -> str:
    return f"A rank holds {min(sizes) / 2**20:,.1f} to {max(sizes) / 2**20:,.1f} MiB."


def describe_estimate(estimate: Estimate, model: Model) -> list[str]:
    topology, (size, local) = model.topology, model.machines
    return [
        f"A model of a training step, on {size} ranks in machines of {local}, with "
        f"{model.batch_size:,} samples each:",
        f"  kernels  {_ms(estimate.kernels)} ms on the busiest rank",
        f"  links    {_ms(estimate.links)} ms, with {topology.latency * 1e6:g} us a collective",
        f"  step     {_ms(estimate.step)} ms, with no overlap and no host time",
        f"A rank sends {_megabytes(estimate.bytes_inside)} MB inside its machine at "
        f"{topology.inside / 1e9:g} GB/s, and {_megabytes(estimate.bytes_between)} MB to others at "
        f"{topology.between / 1e9:g} GB/s.",
    ]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f}"


def _runs(ranks: Sequence[int]) -> str:
    """Such as "0-3 7"."""
    groups = groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in pairs] for _, pairs in groups]
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
