import re
from pathlib import Path

from support.runtime.programs import run_python

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "dlrm.py")
ON_LOOPBACK = [
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]


def assert_learns(target, *launcher, **environment):
    options = "--device", "cuda" if target.on_gpu else "cpu", "--steps", "150"
    text = run_python(*launcher, EXAMPLE, *options, OMP_NUM_THREADS="1", **environment)
    accuracy, baseline = re.search(r"accuracy: (\S+)%.* baseline: (\S+)%", text).groups()
    # With tables that never change, it ends within 3 points of the baseline.
    assert float(accuracy) > max(74, float(baseline) + 4)
    return text


def test_it_learns(pytorch):
    assert_learns(pytorch)


def test_it_learns_under_torchrun(pytorch):
    ranks = "1" if pytorch.on_gpu else "2"  # NCCL needs a GPU for each
    launcher = "-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node", ranks
    text = assert_learns(pytorch, *launcher, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    assert "table_wise" in text
