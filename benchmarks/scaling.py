"""A model of dlrm's sharded SGD step on 8 and 64 GPUs, from one rank's kernels. See README.md."""

import argparse
import gc
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from support.cases import TRAIN, Case, SetCase
from support.reference import check_values, exact_step
from support.timing import GpuTimer, Timer, Work
from support.training import LR, check_update, measure_training, sgd_rates
from support.workload import (
    Workload,
    fill_uniform,
    make_workload,
    ranks_without_repeats,
    rows_of_ranks,
)
from torch import Tensor, profiler

from cuembed.torch import KeyedBags, Placement, ShardingPlan, optim
from cuembed.torch._lookup.features import offsets_of
from cuembed.torch._sharding.exchange import Peers
from cuembed.torch._sharding.pooling import Pooling
from cuembed.torch._sharding.shard import Shard, ShardedBag

SWAPS = ("header", "indices", "lengths", "results", "agreement", "gradients")
# The ranks, and whether tables are cut by columns.
WORLDS = ((1, False), (8, False), (64, False), (64, True))


class AbsentPeers(Peers):
    """Answers a step's collectives with what the other ranks would send, and counts the bytes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self._turns = rank, size, itertools.cycle(SWAPS)
        self.collection = self.batches = self.summed_bytes = 0
        # For each all-to-all, the bytes to each rank and those from each.
        self.traffic = {name: [[0] * size] * 2 for name in SWAPS}
        if size == 1:
            self._turns = itertools.cycle(name for name in SWAPS if name != "agreement")

    def prepare(self, owned: list[Workload], batch: int, widths: list[int]) -> None:
        counts = torch.stack([work.offsets[::batch].diff() for work in owned])
        parts = [work.indices.split(n) for work, n in zip(owned, counts.tolist(), strict=True)]
        lengths = [work.offsets.diff().view(self.size, batch) for work in owned]
        self._counts = counts.sum(0)
        self.replies = {
            "indices": torch.cat([*itertools.chain(*zip(*parts, strict=True))]).int(),
            "lengths": torch.stack(lengths, dim=1).int(),
            "results": owned[0].table.new_zeros(batch * sum(widths)),
            "gradients": torch.cat([work.grad_output for work in owned], dim=1).mul_(self.size),
        }

    def swap(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Tensor:
        name = next(self._turns)
        self.traffic[name] = [[n * sent.itemsize for n in way] for way in (sent_sizes, sizes)]
        if name == "header":
            self.replies[name] = torch.column_stack([sent[:, :-1], self._counts])
        if name == "agreement":
            self.replies[name] = sent.clone()
        if name == "results":
            self.results = sent.detach()
        reply = self.replies[name].view(-1).detach()
        # A rank's part for itself is the real one, which NCCL copies too.
        reply.split(list(sizes))[self.rank].copy_(sent.flatten().split(list(sent_sizes))[self.rank])
        return reply

    def add_up(self, own: Tensor) -> None:
        self.summed_bytes = own.nbytes


def draw_share(case: Case, bag: ShardedBag, peers: Peers) -> tuple[Tensor, Tensor, Workload]:
    """A table's indices and gradient in this rank's batch, and all the work on its part."""
    shard, table = bag._shard, fill_uniform(bag.weight.detach(), -1)
    senders = peers.size if shard.is_held and shard.table.placement.kind != "replicated" else 1
    case = replace(case, batch=senders * case.batch)
    ranks = ranks_without_repeats(case, case.hotness or 1, table.device)
    bags = rows_of_ranks(case, ranks).view(case.batch, -1)
    grad = fill_uniform(table.new_empty(case.batch, case.width), -1)
    is_here = (bags >= shard.rows.start) & (bags < shard.rows.stop)
    indices, offsets = bags[is_here] - shard.rows.start, offsets_of(is_here.sum(1))
    own_columns = grad[:, shard.columns.start : shard.columns.stop] / peers.size
    part = replace(case, width=len(shard.columns))
    work = Workload(part, table, indices, offsets, None, own_columns, len(indices.unique()))
    own_bags, own_grad = (x.chunk(senders)[peers.rank % senders].clone() for x in (bags, grad))
    return own_bags, own_grad, work


def busy_time(work: Work, repeats: int) -> float:
    """The mean microseconds with a kernel or a copy running. Events would count the host's gaps."""
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type.name == "CUDA"]
    spans = [(e.time_range.start, e.time_range.end) for e in events if not e.is_user_annotation]
    if not spans:
        raise RuntimeError("PyTorch's profiler saw no kernel; --wall-clock does without it")
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):  # kernels on two streams overlap
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / repeats


def checked_step(
    case: SetCase, plan: ShardingPlan, peers: AbsentPeers, device: torch.device
) -> Work:
    shards = {name: Shard(plan._tables[name], peers) for name in plan}
    bags = {name: ShardedBag(shard, device, case.dtype) for name, shard in shards.items()}
    pooling = Pooling(bags, plan._features, peers)
    optimizer = optim.SGD([bag.weight for bag in bags.values()], LR)
    shares = map(draw_share, case.tables, bags.values(), itertools.repeat(peers))
    own_bags, own_grads, works = zip(*shares, strict=True)
    offsets = offsets_of(torch.cat([b.new_full((len(b),), b.shape[1]) for b in own_bags]))
    batch = KeyedBags(list(plan), torch.cat([b.flatten() for b in own_bags]), offsets)
    grad_output = torch.cat(own_grads, dim=1)
    owned = [route.feature for route in pooling.routes.by_rank[peers.rank]]
    peers.prepare([works[f] for f in owned], case.batch, pooling.routes.widths)

    def step() -> Tensor:
        out = pooling(batch)
        out.backward(grad_output)
        optimizer.step()
        optimizer.zero_grad()
        return out.detach()

    exact = {f: exact_step(work) for f, work in enumerate(works) if len(work.table)}
    outs: list[Tensor] = []
    held = [works[f] for f in exact]
    check_update(lambda: outs.append(step()), sgd_rates, held, list(exact.values()))
    results = torch.cat([exact[f].out for f in owned], dim=1)
    check_values("what is sent back", peers.results, results, is_peer=False)
    # The other ranks' parts of the output arrive as zeros.
    expected = [torch.zeros_like(grad, dtype=torch.float64) for grad in own_grads]
    for f, (out, *_) in exact.items():
        columns = shards[f"t{f}"].columns
        own = out.chunk(peers.size)[peers.rank] if f in owned else out
        expected[f][:, columns.start : columns.stop] = own
    check_values("the output", outs[0], torch.cat(expected, dim=1), is_peer=False)
    return step


def link_time(ranks: list[AbsentPeers], args: argparse.Namespace) -> float:
    """Microseconds. A collective lasts as long as its fullest link, in either direction."""
    size, local = ranks[0].size, min(ranks[0].size, args.machine_gpus)

    def transfer(inside: float, outside: float) -> float:
        return args.latency + max(inside / args.nvlink, outside / args.network) / 1e3

    def all_to_all(rank: int, sizes: list[int]) -> float:
        inside = sum(sizes[rank - rank % local :][:local])
        return transfer(inside - sizes[rank], sum(sizes) - inside)

    swaps = sum(
        max(all_to_all(peers.rank, way) for peers in ranks for way in peers.traffic[name])
        for name in SWAPS
    )
    # A ring in each machine, and one between the machines for each GPU's share.
    twice, machines = 2 * ranks[0].summed_bytes, math.ceil(size / local)
    ring = transfer(twice * (1 - 1 / local), twice / local * (1 - 1 / machines))
    return swaps + ring if size > 1 else 0


def plan_for(case: SetCase, size: int, by_columns: bool) -> ShardingPlan:
    """The planner's. `by_columns` cuts each table with short bags over four ranks of its own."""
    shapes = {f"t{f}": (rows, width) for f, (rows, width, _) in enumerate(case.shapes)}
    lookups = {f"t{f}": hotness for f, (*_, hotness) in enumerate(case.shapes)}
    options = {"dtype": case.dtype, "lookups": lookups, "batch_size": case.batch}
    plan = ShardingPlan(shapes, size, mode="sum", **options)
    if not by_columns:
        return plan
    names = [name for name in plan if plan[name].kind != "replicated" and lookups[name] < size]
    cuts = {n: Placement("column_wise", range(4 * i, 4 * i + 4)) for i, n in enumerate(names)}
    return ShardingPlan(shapes, size, mode="sum", placement=cuts, **options)


def measure_world(
    case: SetCase, plan: ShardingPlan, device: torch.device, timer: Timer, args: argparse.Namespace
) -> tuple[float, float]:
    """The microseconds of the kernels and of the links."""
    size = len(plan.bytes_by_rank())
    busiest = {load.index(max(load)) for load in zip(*plan._loads, strict=True)}
    ranks, kernels = [AbsentPeers(rank, size) for rank in sorted(busiest)], []
    for peers in ranks:
        gc.collect()  # the last optimizer's cycles hold its tables
        torch.cuda.empty_cache()
        step = checked_step(case, plan, peers, device)
        wall = timer.wall_clock(step)
        kernels.append(wall if args.wall_clock else busy_time(step, timer.repeats))
        del step, peers.replies, peers.results
        sent = [sum(to) - to[peers.rank] for to, _ in peers.traffic.values()]
        megabytes = "".join(f"{n / 1e6:11.3f}" for n in (*sent, peers.summed_bytes))
        times = f"{kernels[-1] / 1e3:9.2f}{wall / 1e3:11.2f}"
        print(f"{size:4}{peers.rank:6}{times}{megabytes}", flush=True)
    return max(kernels), link_time(ranks, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nvlink", type=float, default=360, help="GB/s each way, of a GPU inside its machine")
    add("--network", type=float, default=45, help="GB/s each way, of a GPU to other machines")
    add("--latency", type=float, default=30, help="microseconds for each collective")
    add("--machine-gpus", type=int, default=8, help="the GPUs of one machine")
    add("--repeats", type=int, default=5, help="the steps that are timed")
    add("--wall-clock", action="store_true", help="use no profiler, and so count the host's time")
    args = parser.parse_args()
    if min(args.nvlink, args.network, args.machine_gpus, args.repeats) <= 0 or args.latency < 0:
        parser.error("the numbers must be positive")
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    timer = (GpuTimer if has_gpu else Timer)(args.repeats)
    case = next(case for case in TRAIN if isinstance(case, SetCase) and case.name == "dlrm")
    if not has_gpu:
        shapes = tuple((max(rows // 128, 2 * hot), width, hot) for rows, width, hot in case.shapes)
        case, args.wall_clock = replace(case, batch=case.batch // 128, shapes=shapes), True
    torch.manual_seed(0)
    alone = measure_training([make_workload(t, device) for t in case.tables], timer)["sgd_step"]
    name = torch.cuda.get_device_name() if has_gpu else "CPU"
    print(f"Measured on one {name}, with {case.batch:,} samples a rank, in ms and MB sent")
    print(f"The unsharded step takes {alone / 1e3:.2f} ms.")
    print("GPUs  rank  kernels  with host" + "".join(f"{n:>11}" for n in (*SWAPS, "replicas")))
    worlds = {w: measure_world(case, plan_for(case, *w), device, timer, args) for w in WORLDS}
    host = "" if args.wall_clock else "host time, "
    print(
        f"\nA MODEL, not a measurement. It assumes {args.nvlink:g} GB/s a GPU inside a machine of "
        f"{args.machine_gpus},\n{args.network:g} GB/s a GPU between machines, and "
        f"{args.latency:g} us a collective. It leaves out\n"
        f"{host}waits for other ranks, overlap and dense layers."
    )
    print("GPUs  kernels ms  links ms  step ms  efficiency  vs unsharded")
    for (size, by_columns), (kernels, links) in worlds.items():
        step = kernels + links
        times = f"{kernels / 1e3:12.2f}{links / 1e3:10.2f}{step / 1e3:9.2f}"
        ratios = f"{sum(worlds[WORLDS[0]]) / step:12.1%}{alone / step:14.1%}"
        print(f"{size:4}{times}{ratios}{'  by columns' * by_columns}")


if __name__ == "__main__":
    main()
