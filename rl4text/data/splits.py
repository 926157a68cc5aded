"""Keeping the prompts of training and evaluation apart."""

import json
import logging
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence

from rl4text.data.images import digest
from rl4text.errors import UsageError
from rl4text.types import Sample

logger = logging.getLogger(__name__)


def prompt_key(sample: Sample) -> Hashable:
    """Equal for samples that show the model the same."""
    prompt = sample.prompt
    shown = prompt if isinstance(prompt, str) else (json.dumps(prompt, sort_keys=True, default=repr),)
    return (shown, digest(sample.images)) if sample.images else shown


def hold_out(samples: list[Sample], size: float, seed: int, *, by_row: bool) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and those held out. Unless `by_row`, all samples of a prompt are on one side."""
    count = int(size) if size >= 1 else max(1, round(size * len(samples)))
    if count >= len(samples):
        raise UsageError(f"data.eval_size holds out {count} of {len(samples)} samples, which leaves none to train on.")
    drawn = random.Random(seed).sample(range(len(samples)), count)
    whole = None if by_row else _whole_prompts(samples, drawn)
    chosen = whole or set(drawn)
    train = [sample for index, sample in enumerate(samples) if index not in chosen]
    held_out = [samples[index] for index in sorted(chosen)]
    if not whole:
        warn_of_overlap(train, {"held_out": held_out})
    return train, held_out


def _whole_prompts(samples: list[Sample], drawn: list[int]) -> set[int] | None:
    """The samples that share a prompt with one that was drawn, a prompt at a time, until there are as many."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in _sharing_prompts(samples, [samples[index] for index in drawn]):
        groups.setdefault(key, []).append(index)
    group_of = {index: group for group in groups.values() for index in group}
    if len(group_of[drawn[0]]) == len(samples):
        return None  # One prompt for all, as in a game: the other columns make the task.
    chosen: set[int] = set()
    n_prompts = 0
    for index in drawn:
        if index not in chosen and len(chosen) < len(drawn):
            chosen.update(group_of[index])
            n_prompts += 1
    if len(chosen) == len(samples):
        raise UsageError(
            f"data.eval_size holds out whole prompts, and its {len(drawn)} samples cover all {n_prompts} prompts, "
            "which leaves none to train on. Lower it."
        )
    if n_prompts < len(chosen):
        message = "Prompts repeat, so data.eval_size holds out %d samples with only %d different prompt(s)."
        logger.warning(message, len(chosen), n_prompts)
    return chosen


def warn_of_overlap(train: Sequence[Sample], held_out: Mapping[str, Sequence[Sample]]) -> None:
    wanted = [sample for samples in held_out.values() for sample in samples]
    trained = {key for _, key in _sharing_prompts(train, wanted)} if wanted else set()
    for name, samples in held_out.items():
        if trained and (count := sum(prompt_key(sample) in trained for sample in samples)):
            message = "%d of the %d evaluation samples in %s have a prompt that is also trained on."
            logger.warning(f"{message} Their scores may be too high.", count, len(samples), name)


def _sharing_prompts(samples: Sequence[Sample], others: Sequence[Sample]) -> Iterator[tuple[int, Hashable]]:
    """The index and key of each sample whose prompt is among those of `others`."""
    endings, keys = set(map(_ending, others)), set(map(prompt_key, others))
    for index, sample in enumerate(samples):
        # A chat's key is slow to make, and its last message rules most chats out.
        if _ending(sample) in endings and (key := prompt_key(sample)) in keys:
            yield index, key


def _ending(sample: Sample) -> str | None:
    prompt = sample.prompt
    text = prompt[-1].get("content") if prompt and not isinstance(prompt, str) else prompt
    return text if isinstance(text, str) else None
