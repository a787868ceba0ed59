"""Checks and times sharding on the ranks that run it, and measures their links.

    torchrun --nproc-per-node 8 -m cuembed.torch.check_sharding

It uses NCCL if there are GPUs, and otherwise gloo. The exit status is 1 if a check fails.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist

from ._sharding.checking import agreement, timing
from ._sharding.peers import Peers


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, has_gpu = parser.add_argument, torch.cuda.is_available()
    add("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    add("--batch", type=int, help="a rank's samples; by default 8,192 on a GPU and 256 on a CPU")
    add("--rows", type=int, help="those of the largest tables; by default 256 for each sample")
    add("--steps", type=int, default=10, help="the steps that are timed")
    add("--ranks-per-machine", type=int, help="by default it goes by the host names")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, which tells each process its rank")
    if any(
        n is not None and n < 1 for n in (args.batch, args.rows, args.steps, args.ranks_per_machine)
    ):
        parser.error("the numbers must be positive")
    device = torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    try:
        return int(not run(device, args))
    finally:
        dist.destroy_process_group()


def run(device: torch.device, args: argparse.Namespace) -> bool:
    """Returns whether all checks have passed."""
    peers = Peers("check_sharding", None)
    peers.device = device

    def report(text: str) -> None:
        if peers.rank == 0:
            print(text, flush=True)

    local = args.ranks_per_machine or peers.ranks_per_machine()
    batch = args.batch or (8192 if device.type == "cuda" else 256)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    report(f"{peers.size} ranks in machines of {local}, {name}, {dist.get_backend()}")
    report("\nThe largest difference from one process, after training:")
    is_right = True
    for label, difference in agreement.compare_all(peers, local):
        is_right &= (passes := difference < agreement.TOLERANCE)
        report(f"  {label:24}{difference:9.1e}  {'ok' if passes else 'WRONG'}")
    if not is_right:
        return False
    topology = timing.measure_topology(peers, local, batch)
    report(f"\nMeasured here, for the option `topology`:\n  {topology}")
    report(f"\nA training step with {batch:,} samples a rank, measured and modelled:")
    report(f"  {'plan':24}{'ms':>9}{'prefetched':>12}{'model':>9}{'MB sent':>10}{'model':>9}")
    for label, own in timing.time_all(peers, topology, batch, args.rows or 256 * batch, args.steps):
        times = f"{own.plain * 1e3:9.2f}{own.prefetched * 1e3:12.2f}{own.estimate.step * 1e3:9.2f}"
        modelled = own.estimate.bytes_inside + own.estimate.bytes_between
        report(f"  {label:24}{times}{own.sent / 1e6:10.2f}{modelled / 1e6:9.2f}")
    return True


if __name__ == "__main__":
    sys.exit(main())
