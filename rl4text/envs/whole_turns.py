"""Playing a turn in an environment that is at hand: all at once, unless something has to see each token."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.turns import TurnResult, replay
from rl4text.support.event_loop import call_user

_BLIND_STEPS = {
    kind.step
    for kind in (
        gymnasium.Wrapper,
        gymnasium.RewardWrapper,
        gymnasium.ActionWrapper,
        TimeLimit,
        RecordEpisodeStatistics,
    )
}


def play_turn(env: gymnasium.Env, tokens: Sequence[int]) -> TurnResult:
    core: Any = env.unwrapped
    core._copies_observations = not _ignores_observations(env)
    try:
        played = _play(env, core, tokens)
    finally:
        core._copies_observations = True
    if played.info and is_plain(env):
        core._drop_tokens()
    return played


async def play_turn_async(env: gymnasium.Env, tokens: Sequence[int]) -> TurnResult:
    """Plays a turn in an environment that `is_plain`. It is answered before the last `step`, which cannot await."""

    def up_to_the_answer() -> TurnResult | None:
        played = play_turn(env, tokens[:-1]) if tokens[:-1] else None
        if not (played and played.info):
            core._take(tokens[-1])
        return played

    core: Any = env.unwrapped
    first = await call_user(up_to_the_answer) if core._shaped else up_to_the_answer()
    if first and first.info:
        return first
    await core._answer_ahead()
    runs_users_code = core._shaped or core._over
    last = await call_user(play_turn, env, tokens[-1:]) if runs_users_code else play_turn(env, tokens[-1:])
    return replace(last, rewards=np.concatenate([first.rewards, last.rewards])) if first else last


def _play(env: gymnasium.Env, core: TextGenEnv, tokens: Sequence[int]) -> TurnResult:
    if not (is_plain(env) and core._write(tokens[:-1])):
        return replay(env.step, core._ended_early, tokens)
    for monitor in filter(_is_monitor, wrappers_of(env)):
        monitor.rewards += [0.0] * (len(tokens) - 1)
        monitor.total_steps += len(tokens) - 1
    last = replay(env.step, core._ended_early, tokens[-1:])
    return replace(last, rewards=np.pad(last.rewards, (len(tokens) - 1, 0)))


def is_plain(env: gymnasium.Env) -> bool:
    """Whether `step` is ours, and its wrappers at most count the steps."""
    return _step_of(env.unwrapped) is TextGenEnv.step and all(map(_only_counts, wrappers_of(env)))


def ignores_rewards(env: gymnasium.Env) -> bool:
    """Or, as SB3's Monitor without a file, puts them only where the score can be added later."""
    monitors = filter(_is_monitor, wrappers_of(env))
    return is_plain(env) and all(m.results_writer is None and "score" not in m.info_keywords for m in monitors)


def wrappers_of(env: gymnasium.Env) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _ignores_observations(env: gymnasium.Env) -> bool:
    """Whether no code of the user's gets them. Such code may keep or change one, and so needs a copy."""
    blind = (_only_counts(one) or _step_of(one) in _BLIND_STEPS for one in wrappers_of(env))
    return _step_of(env.unwrapped) is TextGenEnv.step and all(blind)


def _step_of(env: gymnasium.Env) -> Any:
    return vars(env).get("step", type(env).step)


def _only_counts(wrapper: gymnasium.Wrapper) -> bool:
    return _is_monitor(wrapper) or type(wrapper) in (OrderEnforcing, PassiveEnvChecker)


def _is_monitor(wrapper: gymnasium.Wrapper) -> bool:
    monitor = sys.modules.get("stable_baselines3.common.monitor")  # Importing it would load torch.
    return monitor is not None and type(wrapper) is monitor.Monitor
