"""What one table of odd width costs the other tables of its set. See README.md."""

import argparse
from functools import partial

import torch
from support.timing import GpuTimer, Timer

import cuembed

TABLES, ROWS, WIDTH, BATCH = 16, 200_000, 128, 4096


def measure(widths: list[int], dtype: torch.dtype, hotness: int, timer: Timer) -> list[float]:
    """The times of forward and of an SGD step, after a check of both."""
    tables = [torch.randint(-2, 3, (ROWS, width)).to(dtype) for width in widths]
    indices = torch.randint(ROWS, (len(widths), BATCH, hotness))
    table_set = cuembed.TableSet(tables, mode="sum")
    optimizer = cuembed.optim.SGD(table_set, lr=1.0)
    out, t = table_set.forward(indices, return_transpose=True)
    # The numbers are small and whole, so every sum is exact.
    pooled = [table[own].sum(1) for table, own in zip(tables, indices, strict=True)]
    torch.testing.assert_close(out, torch.cat(pooled, 1), rtol=0, atol=0)
    gradient = torch.randint(-2, 3, out.shape).to(dtype)
    expected = [
        table.index_add(0, own.flatten(), columns.repeat_interleave(hotness, 0), alpha=-1)
        for table, own, columns in zip(tables, indices, gradient.split(widths, 1), strict=True)
    ]
    optimizer.step(gradient, t)
    torch.testing.assert_close(tables, expected, rtol=0, atol=0)
    calls = partial(table_set.forward, indices, out=out), partial(optimizer.step, gradient, t)
    return [timer.time(call) for call in calls]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    has_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if has_gpu else "cpu")
    timer = (GpuTimer if has_gpu else Timer)(15)
    print(torch.cuda.get_device_name() if has_gpu else "CPU", "in microseconds: forward, step")
    print(f"{'first width':20}" + "".join(f"{width:>18}" for width in (8, 6, 3)))
    for dtype in (torch.float16, torch.float32):
        for hotness in (1, 4, 20):
            torch.manual_seed(0)
            times = [measure([w] + [WIDTH] * TABLES, dtype, hotness, timer) for w in (8, 6, 3)]
            cells = "".join(f"{forward:10.1f}{step:8.1f}" for forward, step in times)
            print(f"{f'{dtype}, bags of {hotness}'.removeprefix('torch.'):20}{cells}", flush=True)


if __name__ == "__main__":
    main()
