"""Episodes of several turns, played from a script."""

import json
from dataclasses import dataclass

from rl4text import Completion, Sample, TextGenEnv
from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


HURRY = "Hurry."


class Hasty(TextGenEnv):
    """Only a turn that says `HURRY` has a short `tool_timeout`, so that no other must be quick on a busy machine."""

    async def _answer_turn(self, *, threads):
        self._toolbox.timeout = 0.2 if HURRY in self.vocabulary.decode(self._tokens) else 120
        return await super()._answer_turn(threads=threads)


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def make(kind=TextGenEnv, **overrides):
    defaults = {"reward_function": lambda completion: 1.0, "max_prompt_length": 1500, "max_episode_length": 900}
    return kind(**defaults | {"tokenizer": overrides.get("tokenizer") or tiny.byte_tokenizer()} | overrides)


@dataclass
class Episode:
    prompt: str
    ids: list[int]
    """All since the prompt."""
    text: str
    rewards: list[float]
    completion: Completion | None

    @property
    def results(self):
        return [message["content"] for message in self.completion.messages if message["role"] == "tool"]


def play(env, *turns, prompt=CHAT, end="<|im_end|>", sample=None):
    """Each turn is a text, which `end` follows, or ids."""
    observation, _ = env.reset(options={"sample": sample or Sample(prompt)})
    start, rewards = observation["attention_mask"].sum(), []
    for turn in turns:
        for token in env.tokenizer.encode(turn + end, add_special_tokens=False) if isinstance(turn, str) else turn:
            observation, reward, _, _, info = env.step(token)
            rewards.append(reward)
    assert observation in env.observation_space
    ids, decode = observation["input_ids"][observation["attention_mask"] == 1].tolist(), env.tokenizer.decode
    return Episode(decode(ids[:start]), ids[start:], decode(ids[start:]), rewards, info.get("completion"))
