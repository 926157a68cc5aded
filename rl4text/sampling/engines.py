"""From `sampling.engine` to a sampler."""

from rl4text.models.model import Policy
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Sampler
from rl4text.sampling.vllm.sampler import VllmSampler


def sampler_for(policy: Policy) -> Sampler:
    return {"builtin": BuiltinSampler, "vllm": VllmSampler}[policy.sampling.engine](policy)
