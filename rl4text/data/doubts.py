"""Warnings about samples that can be trained on, but are unlikely to be what their writer meant."""

import logging
import re
from collections.abc import Sequence

from rl4text.data.cells import looks_like_chat
from rl4text.data.transcripts import USUAL_ROLES, Transcript
from rl4text.types import Sample

logger = logging.getLogger(__name__)

_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(["']).*\1\s*\]\s*""", re.DOTALL)


def warn_of_doubts(samples: Sequence[Sample], label: str, *, table: bool) -> None:
    # One pass sets the ordinary texts aside.
    prompts = [prompt for sample in samples if not isinstance(prompt := sample.prompt, str) or prompt[:1] in "["]
    if n_empty := prompts.count(""):
        logger.warning("%s: %d of %d prompts are empty.", label, n_empty, len(samples))
    if n_chats := sum(looks_like_chat(prompt) for prompt in prompts if isinstance(prompt, str)):
        message = (
            "%s: %d of %d prompts look like messages, but are read as text. "
            "To use them as chats, parse them in data.map."
        )
        logger.warning(message, label, n_chats, len(samples))
    chats = [prompt for prompt in prompts if not isinstance(prompt, str)]
    chats += [sample.ground_truth for sample in samples if isinstance(sample, Transcript) and sample.ground_truth]
    if roles := {message["role"] for chat in chats for message in chat} - USUAL_ROLES:
        message = "%s: a message has the role %r, which a chat template may leave out. Rename it in data.map."
        logger.warning(message, label, min(roles))
    if table and _all_spell_lists(samples):
        message = "%s: the ground truths look like lists, but are read as text. For lists, use JSON Lines or data.map."
        logger.warning(message, label)


def _all_spell_lists(samples: Sequence[Sample]) -> bool:
    truths = (sample.ground_truth for sample in samples if sample.ground_truth is not None)
    verdicts = (isinstance(truth, str) and _LIST_OF_TEXTS.fullmatch(truth) is not None for truth in truths)
    return next(verdicts, False) and all(verdicts)
