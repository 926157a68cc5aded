"""Playing a turn in an environment that is at hand: all at once, unless something has to see each token."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.turns import TurnResult, replay


def play_turn(env: gymnasium.Env, tokens: Sequence[int]) -> TurnResult:
    core: Any = env.unwrapped
    if not (is_plain(env) and core._write(tokens[:-1])):
        return replay(env.step, core._completion, tokens)
    for monitor in filter(_is_monitor, wrappers_of(env)):
        monitor.rewards += [0.0] * (len(tokens) - 1)
        monitor.total_steps += len(tokens) - 1
    last = replay(env.step, core._completion, tokens[-1:])
    if last.info:
        core._drop_tokens()
    return replace(last, rewards=np.pad(last.rewards, (len(tokens) - 1, 0)))


def is_plain(env: gymnasium.Env) -> bool:
    """Whether `step` is ours, and its wrappers at most count the steps."""
    counts = (_is_monitor(one) or type(one) in (OrderEnforcing, PassiveEnvChecker) for one in wrappers_of(env))
    return type(env.unwrapped).step is TextGenEnv.step and "step" not in vars(env.unwrapped) and all(counts)


def ignores_rewards(env: gymnasium.Env) -> bool:
    """Or, as SB3's Monitor without a file, puts them only where the score can be added later."""
    monitors = filter(_is_monitor, wrappers_of(env))
    return is_plain(env) and all(m.results_writer is None and "score" not in m.info_keywords for m in monitors)


def wrappers_of(env: gymnasium.Env) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _is_monitor(wrapper: gymnasium.Wrapper) -> bool:
    monitor = sys.modules.get("stable_baselines3.common.monitor")  # Importing it would load torch.
    return monitor is not None and type(wrapper) is monitor.Monitor
