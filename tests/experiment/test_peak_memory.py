"""A dry run's estimate of memory: against published sizes, and against measured peaks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Config

from rl4text.experiment.checks import peak_memory
from rl4text.experiment.config.schema import Config
from rl4text.models.memory import footprint
from rl4text.models.memory.footprint import Footprint
from rl4text.models.settings import ModelSettings
from rl4text.parallel import ranks
from tests import tiny
from tests.models.test_lm import load
from tests.models.test_routers import mixture

QWEN_7B = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
# Its parameters, from the shapes of its matrices: the embeddings and the head, and one layer.
OUTSIDE, LAYER = 2 * 152064 * 3584, 3584 * (2 * 3584 + 2 * 512 + 3 * 18944)
PARAMETERS = OUTSIDE + 28 * LAYER


@pytest.fixture
def large(tmp_path):
    """Qwen2.5-7B's sizes, and no weights."""
    Qwen2Config(**QWEN_7B, num_attention_heads=28, num_key_value_heads=4).save_pretrained(tmp_path / "large")
    tiny.tokenizer().save_pretrained(tmp_path / "large")
    return str(tmp_path / "large")


@pytest.fixture
def config_on(large, monkeypatch):
    def config(n_ranks, algorithm=None, sampling=None, **model):
        """Each rank has the same rows, however many ranks there are."""
        monkeypatch.setattr(ranks, "place", lambda: ranks.Place(size=n_ranks))
        return Config.parse(
            {
                "model": {"name": large, "precision": "float32", "device": "cpu", **model},
                "algorithm": {"id": "grpo", "micro_batch_size": 1, **(algorithm or {})},
                "sampling": sampling or {},
                "data": {"train": tiny.PROMPTS},
                "rewards": [tiny.goodness],
                "env": {"n_envs": 8 * n_ranks, "max_prompt_length": 64, "max_episode_length": 64},
            }
        )

    return config


@pytest.fixture
def estimate_on(config_on):
    return lambda *args, **keys: peak_memory.MemoryEstimate(config_on(*args, **keys), torch.device("cuda"), 80 * 2**30)


def roughly(size):
    """Norms, biases and adapters are not in the counts above."""
    return pytest.approx(size, rel=0.01)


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


def test_replicas_hold_a_bucket_for_each_gradient(estimate_on):
    assert estimate_on(1).weights == roughly(12 * PARAMETERS)
    assert estimate_on(4).weights == roughly(16 * PARAMETERS)


def test_a_rank_has_its_shard_two_gathered_layers_and_a_whole_copy_to_sample_from(estimate_on):
    one, shard = estimate_on(1), estimate_on(4, shard=True)
    assert shard.weights == roughly(12 * PARAMETERS / 4 + 4 * PARAMETERS)
    activations = one.update - 4 * PARAMETERS
    assert shard.update == roughly(4 * PARAMETERS / 4 + 8 * (OUTSIDE + 2 * LAYER) + activations)
    assert estimate_on(1, shard=True).peak == one.peak


def test_with_vllm_nothing_is_held_for_sampling(estimate_on):
    found = estimate_on(4, sampling={"engine": "vllm", "url": "http://localhost:8000"}, shard=True)
    assert (found.weights, found.sampling) == (roughly(12 * PARAMETERS / 4), 0)


def test_sharded_models_share_their_base_and_the_mask_model_is_whole_too(estimate_on):
    nlpo, model = {"id": "nlpo", "kl_coef": 0.1}, {"lora": {"r": 1}, "critic": "separate", "precision": "bfloat16"}
    assert estimate_on(8, nlpo, **model, shard=True).weights == roughly(2 * PARAMETERS / 8 + 2 * 2 * PARAMETERS)


@pytest.mark.parametrize(
    ("gib", "model", "expected"),
    [
        (80, {}, ["model.shard=true"]),
        (12, {"precision": "bfloat16"}, ["model.lora=true", "model.quantize=nf4"]),
        (12, {"precision": "bfloat16", "lora": True, "shard": True}, ["model.shard=false", "model.quantize=nf4"]),
    ],
)
def test_several_ranks_are_told_to_shard_or_to_quantize_but_not_both(config_on, monkeypatch, gib, model, expected):
    def built_once(settings, dtype, build=footprint.skeleton):
        """Adding an adapter to 28 layers takes a second, and most keys change no shape."""
        key = repr(settings.lora), settings.quantize, dtype
        return built[key] if key in built else built.setdefault(key, build(settings, dtype))

    built = {}
    monkeypatch.setattr(footprint, "skeleton", built_once)
    keys, peak = peak_memory.keys_that_fit(config_on(8, **model), torch.device("cuda"), gib * 2**30)
    assert keys == expected
    assert peak < gib * 2**30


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
    assert "torchrun" not in again
    assert re.search(r"Use a smaller model.*\n.*torchrun with model.shard=true", said(2, *keys.split()))


@pytest.mark.slow
@pytest.mark.parametrize("cases", ["critic", "lora nf4"])
def test_the_estimate_is_near_the_measured_peak(cases):
    script = Path(__file__).parents[2] / "benchmarks" / "peak_memory.py"
    done = subprocess.run([sys.executable, script, *cases.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
