"""Signs that the model has found a way to please the reward without doing the task."""

from dataclasses import dataclass

import numpy as np

from rl4text.experiment.report.curves import Curve
from rl4text.experiment.report.run import DIVERSITY, Run


@dataclass
class Sign:
    headline: str
    evidence: str
    advice: str


def signs_of_gaming(run: Run) -> list[Sign]:
    """What got worse while the reward rose."""
    reward = run.curves.get("reward/mean")
    if reward is None or len(reward) < 6 or not (_rose(reward) or _held_out_rose(run)):
        return []
    signs = (_diversity_collapsed(run), _length_drifted(run), _rose(reward) and _held_out_reward_fell(run, reward))
    return [sign for sign in signs if sign]


def _held_out_rose(run: Run) -> bool:
    """With few prompts an iteration, the training curve's noise can hide a rise that the fixed prompts show."""
    held_out, errors = run.curves.get("eval/reward"), run.held_out_error
    if held_out is None or not errors:
        return False
    noise = np.hypot(errors.around(held_out.steps[0]), errors.around(held_out.steps[-1]))
    return bool(held_out.values[-1] - held_out.values[0] > 2.5 * noise)


def _rose(curve: Curve) -> bool:
    """Whether the curve ends above its start by more than its noise explains."""
    # Unlike the spread of the values, that of their differences is not inflated by the trend itself.
    noise = np.diff(curve.values).std() / np.sqrt(2)
    return bool(curve.end - curve.start > 2.5 * noise * np.sqrt(2 / curve.window))


def _diversity_collapsed(run: Run) -> Sign | None:
    diversity = run.curves.get(DIVERSITY)
    if diversity is None or diversity.end > diversity.start / 2:
        return None
    return Sign(
        "The reward rose while the completions grew alike.",
        f"At the start {diversity.start:.0%} of their word pairs were distinct, and at the end {diversity.end:.0%}.",
        "The model may have found a phrase that the reward likes whatever the prompt. Read the best completions. "
        "A larger algorithm.kl_coef keeps the model nearer to where it began.",
    )


def _length_drifted(run: Run) -> Sign | None:
    length, unfinished = run.curves.get("length/mean"), run.curves.get("length/unfinished")
    limit = run.setting("env", "max_episode_length")
    evidence = []
    if length and limit and length.end >= max(0.9 * limit, length.start + 0.15 * limit):
        evidence.append(f"Their mean length went from {length.start:.0f} to {length.end:.0f} tokens, of {limit}.")
    if unfinished and unfinished.end >= max(0.5, unfinished.start + 0.3):
        evidence.append(f"The limit cut {unfinished.start:.0%} at the start, and {unfinished.end:.0%} at the end.")
    if not evidence:
        return None
    return Sign(
        "The reward rose while the completions grew to the length limit.",
        " ".join(evidence),
        "The reward may be paying for length itself. Check whether a padded answer outscores a short, good one.",
    )


def _held_out_reward_fell(run: Run, reward: Curve) -> Sign | None:
    held_out = run.curves.get("eval/reward")
    if held_out is None:
        return None
    best, best_step = max(zip(held_out.values, held_out.steps, strict=True))
    last, last_step = held_out.values[-1], held_out.steps[-1]
    # Where training got worse too, the run is unstable, which is another matter.
    shared_fall = max(0.0, reward.around(best_step) - reward.around(last_step))
    errors = run.held_out_error
    noise = np.hypot(errors.around(best_step), errors.around(last_step)) if errors else 0.0
    if best - last - shared_fall <= max(2.5 * noise, (reward.end - reward.start) / 5):
        return None
    return Sign(
        "The reward rose in training but fell on held-out prompts.",
        f"There it was {best:.3g} at step {best_step:.0f}, and {last:.3g} at step {last_step:.0f}.",
        "The model may be learning the training prompts and not the task. Stop earlier, or train on more prompts.",
    )
