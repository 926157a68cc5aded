"""The plain backend on a second device: the CPU's results, with few waits."""

from dataclasses import replace

import pytest
import torch

from rl4text.models.model import Model
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.load import load_model
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, TopMask
from tests import pretend, tiny
from tests.sampling.test_builtin import VOCABULARY
from tests.sampling.test_scheduler import ENDLESS, PROMPTS, params_of, play


def model_on(device, architecture, **overrides):
    lm = load_model(
        ModelSettings(name=tiny.model(architecture, **overrides), precision="float32"), torch.device(device)
    )
    torch.manual_seed(0)
    return Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1).to(device))


def strict_params(model, vocabulary):
    """All that looks at a token."""
    vocabulary = replace(vocabulary, image_ids=(tiny.MARK,))
    return params_of(vocabulary, TopMask(model, 0.95, 2), max_batch=4, min_new_tokens=2, top_p=0.95, top_k=15)


def observe():
    from tests import pretend_gpu

    found = {}
    for device in "cpu", "pretend":
        model = model_on(device, "qwen", use_sliding_window=True, sliding_window=5, max_window_layers=1)
        params = strict_params(model, VOCABULARY.ending_on(stop=["good"]))
        played = play(BuiltinSampler(model), PROMPTS[:5], params, turns=2, max_tokens=10)
        found[device] = [
            {"tokens": turn.tokens} | {n: c.tolist() for n, c in turn.columns.items()} for _, turn in played
        ]
    params = strict_params(model, ENDLESS.ending_on(stop=["never"]))
    with pretend_gpu.counting() as seen:
        BuiltinSampler(model).sample([Request(prompt, 16, 0, params) for prompt in PROMPTS[:4]])
    return found | {"waits": seen.waits}


@pytest.mark.slow
def test_another_device_gives_the_cpus_turns_with_one_wait_in_8_tokens():
    observed = pretend.run(observe)
    for found, expected in zip(observed["pretend"], observed["cpu"], strict=True):
        assert found.keys() == {"tokens", "logp", "entropy", "values", "allowed"}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert sum(observed["waits"].values()) == 16 // 8, observed["waits"]
