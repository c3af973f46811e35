"""The Hugging Face example. It downloads distilgpt2."""

import json
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.slow
@pytest.mark.heavy
def test_the_loss_follows_torchs_for_fifty_steps(tmp_path):
    pytest.importorskip("transformers")

    def losses(*flags):
        path = tmp_path / "losses.json"
        subprocess.run([sys.executable, ROOT / "examples/finetune.py", "--losses", path, *flags], check=True)
        return json.loads(path.read_text())

    ours, theirs = losses(), losses("--torch")
    assert len(ours) == 50 and ours == pytest.approx(theirs, abs=1e-3)
    assert sum(ours[-10:]) < sum(ours[:10])
