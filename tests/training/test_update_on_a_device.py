"""The update on a second device: the CPU's gradient, and few waits."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rl4text.algorithms.preference import PreferenceAlgorithm
from rl4text.algorithms.registry import BUILT_IN
from rl4text.models.forward import packed
from tests import pretend, tiny

pytestmark = pytest.mark.slow


def update(id, architecture, layers=1, model_keys=None, **keys):
    """The gradient's relative error, and the waits for one micro-batch and a step."""
    from tests import pretend_gpu

    def trainer(device):
        env = tiny.vec_env(8, reward_function=lambda completion: len(completion) % 5)
        net = tiny.model(architecture, num_hidden_layers=layers)
        teacher = {"teacher": tiny.model(seed=1)} if id == "distill" else {}
        return tiny.trainer(id, net, env, {"device": device, **(model_keys or {})}, **keys, **teacher)

    def gradient(trainer):
        rollouts, policy = tiny.annotated(trainer, batch), trainer.learner.policy
        with pretend_gpu.counting() as seen:
            loss = tiny.backward(trainer, rollouts)["loss"]
            parts = [weight.grad.flatten().clone() for weight in policy.parameters() if weight.grad is not None]
            policy.step(loss, 1e-3)
        return torch.cat(parts).cpu(), seen.waits

    here, there = trainer("cpu"), trainer(pretend_gpu.NAME)
    batch = tiny.gather(here if here.algorithm.is_sampled else tiny.trainer())
    if isinstance(here.algorithm, PreferenceAlgorithm):
        rows = torch.arange(len(batch.kept))
        batch = SimpleNamespace(kept=replace(batch.kept, group_B=rows // 2, chosen_B=rows % 2 == 0))
    (expected, _), (found, waits) = gradient(here), gradient(there)
    return {"error": ((found - expected).norm() / expected.norm()).item(), "waits": waits}


def updates():
    found = {id: update(id, "llama") for id in BUILT_IN}
    found["t5"] = update("ppo", "t5", model_keys={"critic": "separate"})
    found["gpt2"] = update("grpo", "gpt2", kl_coef=0.1, ent_coef=0.1)
    packed.KEYS_IN_ONE_MASK, packed.QUERIES_AT_ONCE = 4, 2
    return found | {f"{layers} layers": update("grpo", "gemma", layers, group_size=4) for layers in (2, 4)}


@pytest.fixture(scope="module")
def found():
    return pretend.run(updates)


def test_every_algorithm_gives_the_cpus_gradient(found):
    assert {name: each["error"] for name, each in found.items() if not each["error"] < 1e-4} == {}


def test_the_waits_are_few_and_none_repeats_for_each_layer(found):
    assert found["2 layers"]["waits"] == found["4 layers"]["waits"]
    counts = {name: sum(each["waits"].values()) for name, each in found.items()}
    assert counts.pop("t5") <= 32, "two encoder-decoders"
    assert 0 < min(counts.values()) <= max(counts.values()) <= 20, counts
