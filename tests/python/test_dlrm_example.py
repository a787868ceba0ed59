import re
from pathlib import Path

from support.programs import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm.py"


def test_it_learns(pytorch):
    device = "cuda" if pytorch.on_gpu else "cpu"
    text = run_python(str(EXAMPLE), "--device", device, "--steps", "150", OMP_NUM_THREADS="1")
    accuracy, baseline = re.search(r"accuracy: (\S+)%.* baseline: (\S+)%", text).groups()
    # With tables that never change, it ends within 3 points of the baseline.
    assert float(accuracy) > max(74, float(baseline) + 4)
