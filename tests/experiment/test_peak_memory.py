"""A dry run's estimate of memory: against published sizes, and against measured peaks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Config

from rl4text.experiment import peak_memory
from rl4text.models.footprint import Footprint
from rl4text.models.settings import ModelSettings
from tests import tiny
from tests.models.test_lm import load
from tests.models.test_routers import mixture

QWEN_7B = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}


@pytest.fixture
def large(tmp_path):
    """Qwen2.5-7B's sizes, and no weights."""
    Qwen2Config(**QWEN_7B, num_attention_heads=28, num_key_value_heads=4).save_pretrained(tmp_path / "large")
    tiny.tokenizer().save_pretrained(tmp_path / "large")
    return str(tmp_path / "large")


def test_the_sizes_are_those_on_the_models_card(large):
    whole = Footprint.of(ModelSettings(name=large), torch.bfloat16)
    assert (round(whole.trained / 1e9, 1), whole.frozen_bytes, whole.cached) == (7.6, 0, 2 * 28 * 4 * 128)


@pytest.mark.parametrize("architecture", ["gpt2", "t5", "mamba", "mixtral"])
@pytest.mark.parametrize("keys", [{}, {"lora": {"r": 2}, "precision": "bfloat16"}], ids=["whole", "lora"])
def test_the_weights_are_those_that_loading_gives(architecture, keys, tmp_path):
    (mixture(architecture) if architecture == "mixtral" else tiny.model(architecture)).save_pretrained(tmp_path)
    model = load(str(tmp_path), **keys)
    found = Footprint.of(ModelSettings(name=tmp_path, **keys), model.dtype)
    assert found.trained == sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert found.frozen_bytes == sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    assert found.activations > 0


@pytest.mark.slow
def test_a_dry_run_names_keys_with_which_the_model_fits(project, large, monkeypatch):
    def said(gib, *keys):
        monkeypatch.setattr(peak_memory, "capacity_of", lambda _: gib * 2**30)
        common = f"model.name={large}", "model.precision=bfloat16", "model.device=cpu"
        status, output, errors = project.run("train", project.config, "--dry-run", *common, *keys)
        assert status == 0, errors
        return output.partition("Peak memory")[2]

    peak, keys = re.search(r"It would take about (.*) with: (.*)", said(12)).groups()
    assert keys == "model.lora=true model.quantize=nf4"
    again = said(12, *keys.split())
    assert again.startswith(f": about {peak} of the 12.0 GiB on cpu")
    assert "too much" not in again
    assert "Use a smaller model" in said(2, *keys.split())


@pytest.mark.slow
def test_the_estimate_is_within_a_quarter_of_the_measured_peak():
    script = Path(__file__).parents[2] / "benchmarks" / "peak_memory.py"
    done = subprocess.run([sys.executable, script, "critic"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
