"""Sharding: the step at world size 1, and a model of it on 8 and 64 GPUs. See README.md."""

import argparse
import gc
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from support import absent_ranks
from support.absent_ranks import AbsentPeers
from support.cases import EAGER_SETS, SEQUENCES, SetCase
from support.collection_loops import TIMED_LR, Model
from support.reference import check_values, exact_step
from support.timing import Work, loop_times
from support.training import EPS, LR, check_update, sgd_rates
from support.workload import Workload, fill_uniform, ranks_without_repeats, rows_of_ranks
from torch import Tensor, profiler

from cuembed.torch import (
    KeyedBags,
    Placement,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    ShardingPlan,
    Topology,
    optim,
)
from cuembed.torch._lookup.features import offsets_of
from cuembed.torch._sharding.peers import Peers

PARTS = ("alone", "model", "sequences")


def plan_for(case: SetCase, size: int, mode: str, topology: Topology) -> ShardingPlan:
    shapes = {f"t{f}": (rows, width) for f, (rows, width, _) in enumerate(case.shapes)}
    lookups = {f"t{f}": hotness for f, (*_, hotness) in enumerate(case.shapes)}
    options = {"dtype": case.dtype, "lookups": lookups, "batch_size": case.batch}
    return ShardingPlan(shapes, size, mode=mode, topology=topology, **options)


def draw_batches(case: SetCase, size: int, device: torch.device) -> list[KeyedBags]:
    """One for each rank. They agree on which rows are hot."""
    by_table = []
    for table in case.tables:
        table = replace(table, batch=size * case.batch)
        ranks = ranks_without_repeats(table, table.hotness or 1, device)
        by_table.append(rows_of_ranks(table, ranks).view(size, -1))
    lengths = torch.tensor([hotness for *_, hotness in case.shapes], device=device)
    offsets = offsets_of(lengths.repeat_interleave(case.batch))
    keys = [f"t{f}" for f in range(len(by_table))]
    return [KeyedBags(keys, values, offsets) for values in torch.cat(by_table, 1)]


def busy_seconds(work: Work, repeats: int, by_kernel: Counter[str]) -> float:
    """The mean time with a kernel or a copy running. Events would count the host's gaps."""
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type.name == "CUDA"]
    spans = [
        (e.time_range.start, e.time_range.end, e.name) for e in events if not e.is_user_annotation
    ]
    if not spans:
        raise RuntimeError("PyTorch's profiler saw no kernel; --wall-clock does without it")
    total, reached = 0.0, -math.inf
    for start, end, name in sorted(spans):  # a kernel may start before the last has ended
        by_kernel[name] += (own := max(0, end - max(start, reached)) / repeats / 1e6)
        total, reached = total + own, max(reached, end)
    return total


class Rank:
    """One rank's SGD step."""

    def __init__(
        self, plan: ShardingPlan, peers: AbsentPeers, batch: KeyedBags, grad: Tensor
    ) -> None:
        self._peers, self._batch, self._grad = peers, batch, grad
        kind = ShardedEmbeddingBagCollection
        self._tables = absent_ranks.build(kind, plan, peers, mode="sum", device=batch.device())
        self._optimizer = optim.SGD(self._tables.parameters(), LR)

    def check(self, case: SetCase) -> None:
        peers, batch, widths = self._peers, self._batch, [width for _, width, _ in case.shapes]
        # The other ranks' rows and gradients arrive as zeros, which leaves this rank's own entries.
        works, expected, outs = [], torch.zeros_like(self._grad, dtype=torch.float64), []
        own = batch.values().split(batch.length_per_key()), self._grad.split(widths, 1)
        modules = self._tables.embedding_bags.values()
        for table, module, ids, grad, out in zip(
            case.tables, modules, *own, expected.split(widths, 1), strict=True
        ):
            rows, bags = module._shard.rows, ids.view(case.batch, -1)
            if (is_here := (bags >= rows.start) & (bags < rows.stop)).any():
                indices, offsets = bags[is_here] - rows.start, offsets_of(is_here.sum(1))
                weight, distinct = fill_uniform(module.weight.detach(), -1), len(indices.unique())
                work = Workload(table, weight, indices, offsets, None, grad / peers.size, distinct)
                works.append((work, exact := exact_step(work)))
                out.copy_(exact.out)
        check_update(
            lambda: outs.append(self.step()), sgd_rates, *map(list, zip(*works, strict=True))
        )
        check_values("the output", outs[0], expected, is_peer=False)
        self._optimizer.param_groups[0]["lr"] = TIMED_LR
        peers.end_check()

    def step(self) -> Tensor:
        self._peers.new_step()
        self._optimizer.zero_grad()
        out = self._tables(self._batch).values()
        out.backward(self._grad)
        self._optimizer.step()
        return out.detach()


def model_world(case: SetCase, size: int, device: torch.device, args: Any) -> str:
    plan, batches = plan_for(case, size, "sum", args.topology), draw_batches(case, size, device)
    senders, ranks, results = absent_ranks.note_ids(plan, batches), [], []
    grad = fill_uniform(torch.empty(case.batch, sum(s[1] for s in case.shapes), device=device), -1)
    # Every rank's bytes are counted. Of each eighth, the rank that gets the most ids is timed.
    ids = sum(own.told[:, :-1:2].sum(1) for own in senders)
    timed = [own[ids[own].argmax()] for own in np.array_split(np.arange(size), min(size, 8))]
    for number, batch in enumerate(batches):
        ranks.append(peers := AbsentPeers(number, size, senders))
        rank, by_kernel = Rank(plan, peers, batch, grad), Counter[str]()
        if number in timed:
            rank.check(case)
            wall = loop_times({"": rank.step}, 1, args.repeats)[""] / 1e6
            kernels = wall if args.wall_clock else busy_seconds(rank.step, args.repeats, by_kernel)
            results.append((kernels, number, wall, by_kernel))
        else:
            rank.step()
        peers.forget_answers()
        del rank
        gc.collect()  # the optimizer's cycles hold its tables
    kernels, number, wall, by_kernel = max(results, key=lambda own: own[0])
    if args.verbose:
        print(plan.explain(), f"The kernels of rank {number}, in us:", sep="\n")
        print(*(f"{t * 1e6:7.0f}  {name[:150]}" for name, t in by_kernel.most_common(25)), sep="\n")
        print("Each timed rank's ms:", *(f"{own[0] * 1e3:.2f}" for own in results))
    links, estimate = absent_ranks.link_seconds(ranks, plan.topology), plan.estimate()
    times = kernels, wall, links, kernels + links, estimate.step
    sent = absent_ranks.sent_to_others(ranks), estimate.bytes_inside + estimate.bytes_between
    return f"{size:4}" + "".join(
        f"{n:10.2f}" for n in [t * 1e3 for t in times] + [n / 1e6 for n in sent]
    )


def sequences_ratio(case: SetCase, device: torch.device, topology: Topology) -> float:
    """The bytes that 8 ranks send, over those of an id, a row and a gradient for every entry."""
    size = 8
    plan, batches = plan_for(case, size, "concat", topology), draw_batches(case, size, device)
    senders = absent_ranks.note_ids(plan, batches)
    ranks = [AbsentPeers(number, size, senders) for number in range(size)]
    for peers, batch in zip(ranks, batches, strict=True):
        tables = absent_ranks.build(ShardedEmbeddingCollection, plan, peers, device=device)
        optimizer = optim.SGD(tables.parameters(), LR)
        sum(own.values().sum() for own in tables(batch).values()).backward()
        optimizer.step()
    plain = sum(case.batch * (4 + 2 * width * case.dtype.itemsize) for _, width, _ in case.shapes)
    return absent_ranks.sent_to_others(ranks) / (plain * (1 - 1 / size))


def alone(case: SetCase, device: torch.device) -> str:
    """The eager loop of `eager_loop.py`, in a real process group of one rank."""
    model = Model(case, device)

    def sharded(placement: Placement | None) -> Work:
        tables = {key: work.table for key, work in zip(model.keys, model.works, strict=True)}
        own = ShardedEmbeddingBagCollection(tables, mode="sum", placement=placement, device=device)
        optimizer = optim.RowwiseAdagrad(own.parameters(), TIMED_LR, eps=EPS)
        found = own(model.batch).values().detach()
        check_values("the output", found, model.infer().double(), is_peer=False)

        def step() -> None:
            optimizer.zero_grad()
            own(model.batch).values().backward(model.grad_output)
            optimizer.step()

        return step

    times = loop_times({"unsharded": model.train, "sharded": sharded(None)}, 5)
    with mock.patch.object(Peers, "is_alone", lambda _: False):
        times |= loop_times({"exchanging": sharded(Placement("table_wise", exchange="bags"))}, 3)
    ratio = times["sharded"] / times["unsharded"]
    return f"{case.name:14}" + "".join(f"{n / 1e3:11.2f}" for n in times.values()) + f"{ratio:8.2f}"


def shrunken(case: SetCase) -> SetCase:
    shapes = tuple((max(rows // 256, 2 * hot), width, hot) for rows, width, hot in case.shapes)
    return replace(case, batch=max(case.batch // 256, 2), shapes=shapes)


def run(parts: Sequence[str], args: Any) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if has_gpu else "cpu")
    fit: Any = replace if has_gpu else shrunken
    args.wall_clock |= not has_gpu
    torch.manual_seed(0)
    gc.freeze()  # or each collection would walk through all of PyTorch
    print(f"Measured on one {torch.cuda.get_device_name() if has_gpu else 'CPU, at a small size'}")
    if "alone" in parts:
        with tempfile.TemporaryDirectory() as folder:
            dist.init_process_group(
                "nccl" if has_gpu else "gloo", f"file://{folder}/store", None, 1, 0
            )
            print("\nWorld size 1, ms  unsharded    sharded exchanging   ratio")
            for case in (own for own in EAGER_SETS if own.name in args.cases):
                print(alone(fit(case), device), flush=True)
            dist.destroy_process_group()
    if "model" in parts:
        print("\ndlrm's step is A MODEL: measured kernels, counted bytes and assumed links.")
        titles = "kernels", "with host", "links", "step", "planned", "MB sent", "planned"
        print(args.topology, "GPUs" + "".join(f"{title:>10}" for title in titles), sep="\n")
        for size in args.gpus:
            print(model_world(fit(EAGER_SETS[0]), size, device, args), flush=True)
    if "sequences" in parts:
        ratio = sequences_ratio(fit(SEQUENCES), device, args.topology)
        print(f"\nsequences on 8 ranks sends {ratio:.3f} of the bytes of a row for every id")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"some of {', '.join(PARTS)}; by default all")
    names = [case.name for case in EAGER_SETS]
    add("--cases", nargs="+", choices=names, default=names[:1], help="those of the part alone")
    add("--gpus", type=int, nargs="+", default=[8, 64], help="the world sizes to model")
    add("--nvlink", type=float, default=360, help="GB/s each way, of a GPU inside its machine")
    add("--network", type=float, default=45, help="GB/s each way, of a GPU to other machines")
    add("--latency", type=float, default=30, help="microseconds for each collective")
    add("--machine-gpus", type=int, default=8, help="the GPUs of one machine")
    add("--repeats", type=int, default=3, help="the steps that are timed")
    add("--wall-clock", action="store_true", help="use no profiler, and so count the host's time")
    add("--verbose", action="store_true", help="print the plans, and the slowest rank's kernels")
    args = parser.parse_args()
    if set(args.parts) - set(PARTS) or args.repeats < 1 or min(args.gpus) < 2:
        parser.error(f"expected parts among {PARTS}, a repeat or more, and 2 GPUs or more")
    links = {"inside": args.nvlink * 1e9, "between": args.network * 1e9}
    args.topology = Topology(args.machine_gpus, latency=args.latency / 1e6, **links)
    run(args.parts or PARTS, args)


if __name__ == "__main__":
    main()
