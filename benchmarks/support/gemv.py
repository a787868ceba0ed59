"""GEMV against cuBLAS, for group_jagged_gemv.py."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import cuembed

from .report import Result
from .timing import GpuTimer

Product = Callable[[Tensor, Tensor, Tensor], object]

SMALL_LENGTH = 128
SMALL_ROWS = sorted([2**i for i in range(13)] + [3, 100, 500, 1_000, 3_000, 4_095])
LARGE_SHAPES = [(4_096, 4_096), (11_008, 4_096), (1 << 20, 128), (1 << 20, 32)]
WARP_RESULTS = [1, 2, 4, 8, 16, 32]

PRODUCTS: dict[str, Product] = {
    "ours": lambda matrix, vector, out: cuembed.gemv(matrix, vector, out=out),
    "mv": lambda matrix, vector, out: torch.mv(matrix, vector, out=out),
    "mm": lambda matrix, vector, out: torch.mm(vector[None], matrix.T, out=out[None]),
}


def variant_name(warp_results: int, staged: bool) -> str:
    return f"{warp_results}_a_warp" + ("_staged" if staged else "")


def load_variants(path: Path) -> dict[str, Product]:
    run_variant = ctypes.CDLL(str(path.resolve())).run_variant
    run_variant.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int] * 4
    run_variant.restype = ctypes.c_char_p

    def run(warp_results: int, staged: bool, *tensors: Tensor) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        stream = torch.cuda.current_stream().cuda_stream
        if error := run_variant(*addresses, stream, *tensors[0].shape, warp_results, staged):
            raise RuntimeError(error.decode())

    return {
        variant_name(results, staged): partial(run, results, staged)
        for staged in (False, True)
        for results in WARP_RESULTS
    }


def time_products(
    timer: GpuTimer, matrices: Tensor, products: dict[str, Product]
) -> dict[str, float]:
    """For one call, in a graph that makes a call on each matrix."""
    calls, rows, length = matrices.shape
    vector = torch.randn(length, dtype=torch.float16, device="cuda")
    outs = torch.empty(calls, rows, dtype=torch.float16, device="cuda")
    pairs = list(zip(matrices, outs, strict=True))
    exact = torch.stack([matrix.double() @ vector.double() for matrix in matrices])
    stream, times = torch.cuda.current_stream(), {}
    for name, product in products.items():
        product(matrices[0], vector, outs[0])
        graph = torch.cuda.CUDAGraph()
        stream.synchronize()
        graph.capture_begin()
        for matrix, out in pairs:
            product(matrix, vector, out)
        graph.capture_end()
        outs.fill_(float("nan"))
        graph.replay()
        # One rounding, and float32 sums. cuBLAS may round the parts of a split sum too.
        slack = length**0.5 * (4e-3 if name in ("mv", "mm") else 1e-5)
        if not ((outs - exact).abs() <= exact.abs() * 2.0**-11 + slack).all():
            raise AssertionError(f"{name} is wrong at {rows} x {length}")
        times[name] = timer.time(graph.replay) / calls
    return times


def measure(timer: GpuTimer, variants: dict[str, Product]) -> Iterator[Result]:
    shapes = [("small", rows, SMALL_LENGTH) for rows in SMALL_ROWS]
    shapes += [(kind, *shape) for kind in ("large", "transposed") for shape in LARGE_SHAPES]
    # The default stream cannot be captured.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for kind, rows, length in shapes:
            calls = 40 if kind == "small" else 8
            matrices = torch.randn(calls, rows, length, dtype=torch.float16, device="cuda")
            if kind == "transposed":
                matrices = matrices.view(calls, length, rows).mT
            times = time_products(timer, matrices, PRODUCTS | (variants if kind == "small" else {}))
            times["cublas"] = min(times.pop("mv"), times.pop("mm"))
            times[f"{kind}_vs_cublas"] = times["cublas"] / times["ours"]
            yield Result(
                f"{rows}x{length}" + (".T" if kind == "transposed" else ""), "float16", times
            )


def write_plot(path: Path, results: list[Result], setting: str) -> None:
    from matplotlib.figure import Figure

    small = [result.figures for result in results if "small_vs_cublas" in result.figures]
    figure = Figure(figsize=(10, 5), layout="constrained")
    figure.suptitle(f"float16 GEMV at K = {SMALL_LENGTH}; {setting}", fontsize="medium")
    all_axes = figure.subplots(1, 2, sharey=True)
    for axes, staged in zip(all_axes, (False, True), strict=True):
        lines = {"cublas": ("cuBLAS", "k--"), "ours": ("cuembed's choice", "ko-")}
        lines |= {variant_name(n, staged): (f"{n} a warp", "-") for n in WARP_RESULTS}
        for name, (label, style) in lines.items():
            if name in small[0]:
                axes.plot(SMALL_ROWS, [times[name] for times in small], style, label=label, ms=3)
        axes.set(xlabel="N", title="vector in shared memory" if staged else "vector through L1")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    all_axes[0].set(ylabel="microseconds a call", ylim=(0, None))
    all_axes[0].legend(ncols=2)
    figure.savefig(path, dpi=100)
