"""The fast paths under real torchrun on gloo, with replicas and shards. One plain process gives the expected value."""

import sys
from pathlib import Path

import pytest
import torch

from rl4text.models.forward import fallbacks
from tests import fake_cuda
from tests.experiment import on_ranks, on_shards
from tests.experiment.test_sharding import assert_same_gradients, models  # noqa: F401
from tests.experiment.test_torchrun import torchrun

REFERENCE = {"algorithm": on_ranks.GROUPS | {"kl_coef": 0.1}}
CASES = {
    "replicas": (False, {}),
    "shards": (True, {}),
    "shards with lora and checkpointing": (True, {"lora": {"r": 3}, "gradient_checkpointing": True}),
}


def config(models, output, case, **keys):  # noqa: F811
    return on_shards.config(
        Path(models), "llama", output, REFERENCE | {"model": CASES[case][1] | keys}, shard=CASES[case][0]
    )


def run_on_two(models, folder):  # noqa: F811
    seen = {}
    for case in CASES:
        with fake_cuda.gpu(recorded=False) as gpu:
            gradients = on_ranks.gradients(config(models, Path(folder, case), case, compile=True))
            seen[case] = gradients, len(gpu.compiled), gpu.n_replays, list(fallbacks.reported)
    torch.save(seen, Path(folder, f"{on_ranks.RANK}.pt"))


@pytest.mark.slow
@pytest.mark.cluster
def test_two_ranks_give_the_gradients_of_one_and_compile_one_layer_for_all(models, tmp_path):  # noqa: F811
    script = f"import sys, tests.conftest, {__name__} as script; script.run_on_two(*sys.argv[1:])"
    with torchrun(2, "--no-python", sys.executable, "-c", script, models, tmp_path) as process:
        errors = process.communicate(timeout=550)[1]
    assert process.returncode == 0, errors
    for case, (gradients, n_compiled, n_replays, lost) in torch.load(tmp_path / "0.pt").items():
        assert_same_gradients(gradients, on_ranks.gradients(config(models, tmp_path / f"one {case}", case)))
        # For sampling, a layer and two reductions. For the policy and for the reference, a layer and the logits.
        assert (n_compiled, lost) == (7, []) and n_replays, (case, errors)
