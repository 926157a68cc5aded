"""Other people's environments, whose observations and actions are strings, as a `TextGenEnv`."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from rl4text.envs.registry import find_env, game_maker
from rl4text.envs.text_gen import TextGenEnv
from rl4text.errors import UsageError
from rl4text.support.seeds import derive_seed, seeded
from rl4text.types import Message, Reply, Sample, content_text

FIRST_HELD_OUT_SEED = 2**30
"""Training draws its games' seeds below this."""


def nothing_more(completion: str) -> float:
    """The score where there is no reward function, as the environment pays its own rewards."""
    return 0.0


def game_sample(seed: int) -> Sample:
    """Its prompt is filled in when the game is reset."""
    return Sample("", meta={"seed": seed}, id=seed)


class GameEnv(TextGenEnv):
    """Plays a Gymnasium environment whose observations and actions are strings. A turn is one of its steps.

    `game` is such a class, a function that makes one, `file.py:Class`, a registered id, or `textarena:GAME`. It is
    built with `game_args`. Its observations are a user's messages, after `system`, or plain text where the tokenizer
    has no chat template. The other arguments are `TextGenEnv`'s, and `reward_function` is optional.
    """

    def __init__(
        self, *, game: Any, game_args: Mapping[str, Any] | None = None, system: str | None = None, **kwargs: Any
    ) -> None:
        kwargs.setdefault("reward_function", nothing_more)
        super().__init__(**kwargs)
        if self.samples:
            raise UsageError("A game makes its own prompts, so it takes no samples.")
        self._system, self._is_chat = system, bool(self._encoder.chats.template.source)
        self.game = _of_strings(game_maker(find_env(game), copy.deepcopy(game_args or {}))())

    def make_sample(self, rng: np.random.Generator) -> Sample:
        return game_sample(int(rng.integers(FIRST_HELD_OUT_SEED)))

    def begin_episode(self) -> None:
        if "seed" not in self.sample.meta:
            raise UsageError('A game makes its own prompts. To choose one, give Sample("", meta={"seed": 7}).')
        with self._seeded(0):
            observation, _ = self._unpacked("reset", self.game.reset(seed=self.sample.meta["seed"]), "info")
        texts = {"system": self._system, "user": observation}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
        prompt = messages if self._is_chat else "".join(f"{message['content']}\n" for message in messages)
        self.sample = replace(self.sample, prompt=prompt)

    def reply(self, messages: Sequence[Message]) -> Reply:
        with self._seeded(len(messages)):
            result = self.game.step(content_text(messages[-1]["content"]).strip())
        observation, reward, terminated, truncated, info = self._unpacked(
            "step", result, "reward", "terminated", "truncated", "info"
        )
        # The rest may not pickle, or may be changed by the next episode before this one is scored.
        self.state |= {key: value for key, value in info.items() if np.isscalar(value)}
        content = observation if self._is_chat else f"\n{observation}\n"
        return Reply(content, reward=reward, done=bool(terminated or truncated))

    def close(self) -> None:
        with contextlib.closing(self.game):
            super().close()

    def _encode(self, sample: Sample) -> list[int]:
        ids, is_cut = self._encoder(sample)
        if is_cut:
            _warn_of_cut(self.max_prompt_length)
        return ids

    def _seeded(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Many games draw from the global generators, which would tie each episode to the others in flight."""
        return seeded(derive_seed(self.sample.meta["seed"], "game", step))

    def _unpacked(self, method: str, result: Any, *others: str) -> Any:
        name = f"{type(self.game.unwrapped).__name__}.{method}"
        if not (isinstance(result, tuple) and len(result) == 1 + len(others) and isinstance(result[-1], Mapping)):
            raise UsageError(f"{name} should return (observation, {', '.join(others)}), not {result!r:.200}.")
        if not isinstance(result[0], str):
            raise UsageError(f"{name} should give a string as its observation, not {result[0]!r:.200}.")
        return result


@functools.cache
def _warn_of_cut(limit: int) -> None:
    warnings.warn(f"The game's prompt is over {limit} tokens, and is cut. Raise max_prompt_length.", stacklevel=1)


def _of_strings(game: Any) -> gymnasium.Env:
    """A space may be left out, or be a class of the game's own."""
    if not isinstance(game, gymnasium.Env) or isinstance(game.unwrapped, TextGenEnv):
        raise UsageError(f"A game should be a gymnasium.Env of strings, not {game!r}.")
    for kind in "observation", "action":
        space = getattr(game, f"{kind}_space", None)
        is_stock = type(space).__module__.startswith("gymnasium.") and type(space) is not gymnasium.Space
        if is_stock and not isinstance(space, gymnasium.spaces.Text):
            game.close()
            raise UsageError(
                f"The {kind}s of {type(game.unwrapped).__name__} are a {type(space).__name__}, and a language model "
                "needs strings. Wrap it in an environment whose spaces are gymnasium.spaces.Text."
            )
    return game
