"""Each of reasoning-gym's tasks, scored by its own scorer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.data.sources.reasoning_gym import open_task
from rl4text.errors import UsageError
from rl4text.rewards.base import Reward, SingleReward
from rl4text.rewards.builtin._answers import boxes
from rl4text.rewards.builtin._thinking import reply
from rl4text.support.imports import require
from rl4text.types import Completion, Sample, Score

_RUN_THE_ANSWER = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
}
"""Tasks whose scorer gives the answer to Python's `eval`, directly or through SymPy."""
_HARMLESS_WORD = re.compile(r"[a-z_]|[A-Z]+|a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|Integral|e\d+")

_tasks: dict[str, Any] = {}


class ReasoningGym(SingleReward):
    """What the sample's task gives the bare answer, from 0 to 1. The extra `accuracy` is 1 only for full marks."""

    def __init__(self) -> None:
        require("reasoning_gym", "reasoning-gym")

    def prepare(self, samples: Sequence[Sample]) -> None:
        if samples and not any(map(_task_of, samples)):
            raise UsageError(
                f"The reward {self.name} needs samples of a source such as reasoning_gym:chain_sum, "
                "with their metadata column, but the data has none."
            )

    def _load(self) -> Reward:
        import reasoning_gym  # noqa: F401

        return self

    def _score(self, completion: Completion) -> Score | None:
        sample = completion.sample
        if (name := _task_of(sample)) is None:
            return None
        args = sample.meta.get("args") or {}
        if (key := f"{name} {args}") not in _tasks:
            _tasks[key] = open_task(name, {**args, "size": 1, "seed": 0})
        text = reply(completion)
        # The plain text has no stray special tokens, but may have lost the tags around the reasoning too.
        answer = _bare_answer(completion.plain_text or text if text == completion.text else text)
        entry = {"question": sample.prompt_text, "answer": sample.ground_truth, "metadata": sample.meta["metadata"]}
        is_refused = not text.strip() or (name in _RUN_THE_ANSWER and _may_be_code(answer))
        value = 0.0 if is_refused else float(_tasks[key].score_answer(answer, entry))
        return Score(value, extras={"accuracy": float(value >= 1)})


def _task_of(sample: Sample) -> str | None:
    metadata = sample.meta.get("metadata")
    return metadata.get("source_dataset") if isinstance(metadata, Mapping) else None


def _bare_answer(text: str) -> str:
    """What the last `<answer>` tags hold, or else the last box, or else the whole reply."""
    _, opened, inside = text.rpartition("<answer>")
    if opened:  # A stop text may have taken the closing tag.
        return inside.partition("</answer>")[0].strip()
    return (max(boxed).content if (boxed := list(boxes(text))) else text).strip()


def _may_be_code(answer: str) -> bool:
    """Whether it is more than a formula or a list. SymPy's functions evaluate strings, so none may be given one."""
    has_other_words = not all(map(_HARMLESS_WORD.fullmatch, re.findall(r"[^\W\d]\w*", answer)))
    return has_other_words or ("(" in answer and ("'" in answer or '"' in answer))
