"""Why the reward taught nothing, for an iteration's warning and for the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl4text.algorithms.base import Algorithm
from rl4text.errors import printable
from rl4text.types import Completion

if TYPE_CHECKING:
    from rl4text.models.rollouts import Rollouts

TOOL_ERROR = "Error: "
"""How the result of a call that failed begins."""

CUT_OFF = "Every completion was cut off at the limit, so env.{key} may be too short for an answer"
NO_CAUSE_FOUND = "The task may be too hard or too easy, or sampling.temperature too low"


def why_nothing_was_learned(
    algorithm: Algorithm, sampled: Rollouts, kept: Rollouts, trained: Rollouts, key: str
) -> str | None:
    """Returns None if the reward taught something. `trained` are the update's rows, and `key` names their limit."""
    if not algorithm.needs_rewards:
        return None
    if not sampled.scored_B.any():
        return "no completion got a score"
    if len(kept) and not len(trained):
        return f"every completion was cut off, and mask_unfinished leaves those out. Raise env.{key}"
    has_advantage = trained.advantages_BT is not None and trained.advantages_BT.any()
    if algorithm.rows_per_prompt > 1 and not has_advantage:
        symptom = f"no group's {algorithm.group_filter[0] or 'reward'} varied, so no completion was better than another"
    elif not has_advantage:
        symptom = "every advantage was 0"
    elif algorithm.has_critic and len(trained) > 1 and len(trained.rewards_BT.sum(1).unique()) == 1:
        symptom = "every completion got the same reward"  # The advantages are then the critic's errors.
    else:
        return None
    return f"{symptom}. {likely_cause(sampled.completions, algorithm.rows_per_prompt, key)}"


def limit_that_cut(longest: int, max_episode_length: int, max_turn_length: int | None) -> str:
    """Returns the key of the limit that cut episodes off, given the length of the longest."""
    has_turn_limit = max_turn_length is not None and max_turn_length < max_episode_length
    return "max_turn_length" if has_turn_limit and longest < max_episode_length else "max_episode_length"


def likely_cause(completions: Sequence[Completion], group_size: int, limit_key: str = "max_episode_length") -> str:
    """Says why an iteration's rewards were all the same. A group's completions are neighbours."""
    results = Counter(result for completion in completions for result in said_by("tool", completion))
    if results and all(result.startswith(TOOL_ERROR) for result in results):
        commonest = results.most_common(1)[0][0].removeprefix(TOOL_ERROR)
        return f"All {results.total()} tool calls failed, most often with: {printable(commonest[:300]).rstrip('.')}"
    if not any(completion.finished for completion in completions):
        return CUT_OFF.format(key=limit_key)
    if not any(completion.text.strip() for completion in completions):
        return "Every completion was empty. Check the prompt with --dry-run, or set sampling.min_new_tokens"
    texts = {(row // group_size, completion.text) for row, completion in enumerate(completions)}
    if group_size > 1 and len(texts) == len(completions) // group_size:
        return "Each group's completions were all the same text. Raise sampling.temperature, top_k or top_p"
    return NO_CAUSE_FOUND


def said_by(role: str, completion: Completion) -> list[str]:
    """The contents of its messages after the prompt."""
    return [str(message.get("content")) for message in completion._episode_messages if message.get("role") == role]
