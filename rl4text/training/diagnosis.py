"""Why an iteration learned nothing."""

from collections import Counter
from collections.abc import Sequence

from rl4text.algorithms.base import Algorithm
from rl4text.errors import printable
from rl4text.models.rollouts import Rollouts
from rl4text.training.hooks import Batch
from rl4text.types import Completion, Message


def why_nothing_was_learned(algorithm: Algorithm, batch: Batch, trained: Rollouts) -> str | None:
    """None if the reward taught something. `trained` are the rows of the update, with their advantages."""
    if not algorithm.is_sampled or (trained.advantages_BT is not None and trained.advantages_BT.any()):
        return None
    sampled = batch.sampled
    if not sampled.scored_B.any():
        return "no completion got a score"
    if len(batch.kept) and not len(trained):
        return "every completion was cut off, and mask_unfinished leaves those out. Raise max_episode_length"
    if algorithm.rows_per_prompt == 1:
        symptom, guess = "every advantage was 0", "The reward may be 0 for every completion"
    else:
        symptom = f"no group's {algorithm.group_filter[0] or 'reward'} varied, so no completion was better than another"
        guess = "The task may be too hard or too easy, or sampling.temperature too low"
    return f"{symptom}. {_cause(sampled, algorithm.rows_per_prompt) or guess}"


def _cause(rollouts: Rollouts, group_size: int) -> str | None:
    """One that holds for the whole batch."""
    messages = (message for completion in rollouts.completions for message in _after_prompt(completion))
    results = Counter(str(message.get("content")) for message in messages if message.get("role") == "tool")
    if results and all(result.startswith("Error: ") for result in results):
        commonest = results.most_common(1)[0][0].removeprefix("Error: ")
        return f"All {results.total()} tool calls failed, most often with: {printable(commonest[:300]).rstrip('.')}"
    if not rollouts.finished_B.any():
        return "Every completion was cut off at the limit, so max_episode_length may be too short for an answer"
    if not any(completion.text.strip() for completion in rollouts.completions):
        return "Every completion was empty. Check the prompt with --dry-run, or set sampling.min_new_tokens"
    texts = {(group, c.text) for group, c in zip(rollouts.group_B.tolist(), rollouts.completions, strict=True)}
    if group_size > 1 and len(texts) == len(rollouts) // group_size:
        return "Each group's completions were all the same text. Raise sampling.temperature, top_k or top_p"
    return None


def _after_prompt(completion: Completion) -> Sequence[Message]:
    prompt = completion.sample.prompt
    return completion.messages[1 if isinstance(prompt, str) else len(prompt) :]
