"""Group select and add, the jagged conversions and GEMV, against their peers. See README.md."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from support import gemv, report, targets
from support.report import Result
from support.timing import SPIN_CYCLES, GpuTimer, Timer, Work
from torch import Tensor

import cuembed
import cuembed.torch

GROUP_MEMBERS, GROUP_ROWS, GROUP_INDICES = 32, 100_000, 32_768
GROUP_WIDTHS = [4, 16, 128]
# Batch, length and width.
JAGGED_SHAPES = {"jagged": (1_024, 512, 96), "short": (65_536, 32, 32), "narrow": (65_536, 64, 4)}
CONVERSIONS = [1, 2, 8]
# FBGEMM 1.6.0 on an H100 80GB.
FBGEMM = {
    "width-4": {"select": 160, "select_add": 327},
    "width-16": {"select": 168, "select_add": 389},
    "width-128": {"select": 637, "select_add": 1_833},
    "jagged": {"dense_to_jagged": 121, "jagged_to_dense": 136},
}


class GroupTimer(GpuTimer):
    """The host needs longer to get ahead of a group's many arrays."""

    def _clear_cache(self) -> None:
        super()._clear_cache()
        torch.cuda._sleep(10 * SPIN_CYCLES)


def check_equal(what: str, result: Tensor, expected: Tensor) -> None:
    if not torch.equal(result, expected):
        raise AssertionError(f"{what} is wrong")


def compare(timer: Timer, case: str, ours: dict[str, Work], peers: dict[str, Work]) -> Result:
    figures = {name: timer.time(work) for name, work in ours.items()}
    recorded = FBGEMM.get(case, {}) if isinstance(timer, GpuTimer) else {}
    figures |= {f"{name}_vs_fbgemm": time / figures[name] for name, time in recorded.items()}
    figures |= {f"{name}_vs_torch": timer.time(w) / figures[name] for name, w in peers.items()}
    return Result(case, "float32", figures)


def measure_group(timer: Timer, width: int, device: str, shrink: int) -> Result:
    rows, count = GROUP_ROWS // shrink, GROUP_INDICES // shrink
    inputs = [torch.randn(rows, width, device=device) for _ in range(GROUP_MEMBERS)]
    indices = [torch.randint(rows, (count,), device=device) for _ in inputs]
    leaves = [table.detach().requires_grad_() for table in inputs]
    all_sums = torch.empty(GROUP_MEMBERS, rows, width, device=device)
    sums = list(all_sums)

    def select() -> list[Tensor]:
        return cuembed.group_index_select(inputs, indices)

    def select_add() -> list[Tensor]:
        values = select()
        all_sums.zero_()
        cuembed.group_index_add(sums, indices, values)
        return sums

    def by_autograd() -> tuple[Tensor, ...]:
        values = cuembed.torch.group_index_select(leaves, indices)
        return torch.autograd.grad(values, leaves, values)

    def torch_select() -> list[Tensor]:
        return [table.index_select(0, some) for table, some in zip(inputs, indices, strict=True)]

    def torch_select_add() -> list[Tensor]:
        values = torch_select()
        all_sums.zero_()
        return [t.index_add_(0, i, v) for t, i, v in zip(sums, indices, values, strict=True)]

    check_equal("the select", torch.stack(select()), torch.stack(torch_select()))
    for work in (select_add, by_autograd, torch_select_add):
        for found, table, some in zip(work(), inputs, indices, strict=True):
            exact = table.double() * torch.bincount(some, minlength=rows)[:, None]
            if not torch.allclose(found.double(), exact, rtol=1e-6, atol=0):
                raise AssertionError(f"{work.__name__} is wrong")
    picked = select()
    ours: dict[str, Work] = {
        "select": select,
        "add": lambda: cuembed.group_index_add(sums, indices, picked),
        "select_add": select_add,
        "by_autograd": by_autograd,
    }
    peers: dict[str, Work] = {"select": torch_select, "select_add": torch_select_add}
    return compare(timer, f"width-{width}", ours, peers)


def measure_jagged(timer: Timer, case: str, device: str, shrink: int) -> Result:
    batch, length, width = JAGGED_SHAPES[case]
    lengths = torch.randint(2, length, (batch // shrink,), device=device)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    total = int(offsets[-1])
    dense = torch.randn(len(lengths), length, width, device=device)
    is_used = torch.arange(length, device=device) < lengths[:, None]
    values = dense[is_used]

    def searched(count: int = 1) -> list[Tensor]:
        return [cuembed.dense_to_jagged(dense, offsets, total=total) for _ in range(count)]

    def by_ids(count: int = 1) -> list[Tensor]:
        ids = cuembed.bag_ids(offsets, total=total)
        return [cuembed.dense_to_jagged(dense, offsets, bag_ids=ids) for _ in range(count)]

    aten = torch.ops.aten
    ours: dict[str, Work] = {
        "dense_to_jagged": lambda: searched()[0],
        "jagged_to_dense": lambda: cuembed.jagged_to_dense(values, offsets, length),
    }
    peers: dict[str, Work] = {
        "dense_to_jagged": lambda: aten._padded_dense_to_jagged_forward(dense, [offsets], total),
        "jagged_to_dense": lambda: aten._jagged_to_padded_dense_forward(
            values, [offsets], [length]
        ),
    }
    for name, expected in zip(ours, (values, dense * is_used[..., None]), strict=True):
        check_equal(name, ours[name](), expected)
        check_equal(f"PyTorch's {name}", peers[name](), expected)
    check_equal("the conversion by bag ids", by_ids()[0], values)
    result = compare(timer, case, ours, peers)
    for n in CONVERSIONS:
        result.figures[f"search_x{n}"] = timer.time(lambda n=n: searched(n))
        result.figures[f"ids_x{n}"] = timer.time(lambda n=n: by_ids(n))
    return result


def measure(part: str, args: argparse.Namespace) -> Iterator[Result]:
    on_gpu = args.device == "cuda"
    timer = (
        (GroupTimer if part == "group" else GpuTimer)(args.repeats)
        if on_gpu
        else Timer(args.repeats)
    )
    shrink = 1 if on_gpu else 8
    if part == "group":
        yield from (measure_group(timer, width, args.device, shrink) for width in GROUP_WIDTHS)
    elif part == "jagged":
        yield from (measure_jagged(timer, case, args.device, shrink) for case in JAGGED_SHAPES)
    else:
        variants = gemv.load_variants(args.variants) if args.variants else {}
        yield from gemv.measure(timer, variants)


def format_table(results: list[Result]) -> str:
    """A row for each case, without the variants of GEMV, which the plot shows."""
    names = dict.fromkeys(name for r in results for name in r.figures if "_a_warp" not in name)
    lines = [" " * 16 + "  ".join(name.rjust(8) for name in names)]
    for result in results:
        cells = {name: f"{figure:.2f}" for name, figure in result.figures.items()}
        row = (cells.get(name, "-").rjust(max(len(name), 8)) for name in names)
        lines.append(result.case.ljust(16) + "  ".join(row))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["group", "jagged", "gemv"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--variants", type=Path, metavar="LIB.so", help="gemv_variants.cu, built")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    parts = args.parts or ["group", "jagged", "gemv"][: 3 if on_gpu else 2]
    if args.repeats < 1:
        parser.error("--repeats must be positive")
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu runs what needs none")
    if "gemv" in parts and not on_gpu:
        parser.error("gemv is timed in CUDA graphs, so it needs a GPU")
    torch.manual_seed(0)
    setting = f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}"
    print(f"{setting}. Times in microseconds; vs: how many times faster.")
    args.out.mkdir(parents=True, exist_ok=True)
    for part in parts:
        results = list(measure(part, args))
        print("", format_table(results), sep="\n")
        if on_gpu:
            print(*targets.verdicts("group_jagged_gemv", results), sep="\n")
        report.write_csv(args.out / f"{part}.csv", results, setting)
        if part == "gemv":
            gemv.write_plot(args.out / "gemv.png", results, setting)


if __name__ == "__main__":
    main()
