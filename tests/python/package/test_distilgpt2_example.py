import re
from pathlib import Path

import pytest
from support.runtime.programs import run_python

EXAMPLE = Path(__file__).parents[3] / "examples" / "distilgpt2.py"


@pytest.fixture(scope="module")
def downloaded():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("distilgpt2 is not in the cache, and Hugging Face cannot be reached")


def test_logits_and_gradients_stay_the_same(pytorch, downloaded):
    text = run_python(str(EXAMPLE), "--device", pytorch.device, OMP_NUM_THREADS="1")
    assert "converted: transformer.wte, transformer.wpe" in text
    assert "shares the table of tokens: True" in text
    logits, gradients = map(float, re.findall(r"difference in .*: (\S+)", text))
    assert logits == 0 and gradients < 1e-6
