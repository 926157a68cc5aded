"""The update on a second device: the CPU's gradient, and few waits."""

import pytest
import torch

from rl4text import Sample
from rl4text.algorithms.registry import BUILT_IN
from rl4text.models import packed
from tests import pretend, tiny

SAMPLES = [Sample(prompt, ["good a", "b"]) for prompt in tiny.PROMPTS]


def update(id, architecture, layers=2, model_keys=None, **keys):
    """The gradient's relative error, and the waits for one micro-batch and a step."""
    import pretend_gpu

    def trainer(device):
        env = tiny.vec_env(8, samples=SAMPLES, reward_function=lambda completion: len(completion) % 5)
        net = tiny.model(architecture, num_hidden_layers=layers)
        return tiny.trainer(id, net, env, {"device": device, **(model_keys or {})}, **keys)

    def gradient(trainer):
        tiny.backward(trainer, tiny.annotated(trainer, batch))
        return torch.cat([p.grad.flatten().cpu() for p in trainer.policy.parameters() if p.grad is not None])

    here, there = trainer("cpu"), trainer(pretend_gpu.NAME)
    batch = tiny.gather(here if here.algorithm.is_sampled else tiny.trainer())
    expected, rollouts = gradient(here), tiny.annotated(here, batch)
    error = (gradient(there) - expected).norm() / expected.norm()
    with pretend_gpu.counting() as seen:
        there.loop.policy.step(tiny.backward(there, rollouts)["loss"], 1e-3)
    return {"error": error.item(), "waits": seen.waits}


def updates():
    found = {id: update(id, "llama") for id, cls in BUILT_IN.items() if cls.is_sampled or id == "sft"}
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
    many = {name: each["waits"] for name, each in found.items() if not 0 < sum(each["waits"].values()) <= 12}
    assert many.keys() <= {"t5"}, many
