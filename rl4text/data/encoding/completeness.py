"""Checks that every part of a sample reaches the model's tokens.

What a chat template omits depends on a chat's shape: its roles, and which messages have text, reasoning and calls. So
one sample of each shape is rendered with a marker in place of each text, and every marker must appear.
"""

import json
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from rl4text.data.chats import reasoning
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.template import text_of
from rl4text.data.encoding.images import chat_with_images, named
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.samples.maker import StoredSample, as_messages, doubtful
from rl4text.data.samples.messages import USUAL_ROLES, is_image, is_learnt
from rl4text.data.samples.pairs import pair_of
from rl4text.data.samples.template_columns import tool_names
from rl4text.data.settings import Form
from rl4text.data.sources.rows import is_chat
from rl4text.errors import UsageError
from rl4text.types import Message, Sample

_OLMO_KEYS = {"functions": "the functions", "function_calls": "the function_calls"}


def check_samples(
    samples: Sequence[Sample], encoder: PromptEncoder, form: Form, model_config: Any, *, strict: bool, writes_text: bool
) -> None:
    if strict:
        is_apart = model_config.is_encoder_decoder  # Such a model's answer does not use the chat template.
        check_messages(samples, encoder, "prompts" if is_apart else form, as_one_text=not writes_text)
    check_embeddings(samples, encoder, form, getattr(model_config.get_text_config(), "vocab_size", None))


def check_messages(
    samples: Iterable[Sample], encoder: PromptEncoder, form: Form = "prompts", *, as_one_text: bool = False
) -> None:
    """Refuses a sample if the chat template omits any of it. A reward model reads a pair `as_one_text`."""
    seen: set[Hashable] = set()
    for sample in samples:
        is_stored = isinstance(sample, StoredSample)
        options = encoder.row_options(sample, is_stored=is_stored)
        if options.get("tools") and not is_stored:
            _check_tools_can_run(options["tools"], encoder.chats, sample)
        if isinstance(sample.prompt, str) and not sample.images:
            continue
        prompt = chat_with_images(sample) if sample.images else as_messages(sample.prompt)
        for answer in _answers(sample, form) or [()]:
            setting = json.dumps(options | {"tools": "tools" in options}) if options else ""
            if prompt and (key := (_shape(prompt, answer), setting, bool(sample.images))) not in seen:
                seen.add(key)
                chats = encoder.for_row(sample, is_stored=is_stored).chats
                shown = options.get("tools") if chats.template.tools == options.get("tools") else ()
                _check_sample(sample, chats, prompt, answer, tool_names(shown), as_one_text=as_one_text)


def check_embeddings(samples: Iterable[Sample], encoder: PromptEncoder, form: Form, n_embeddings: int | None) -> None:
    """Refuses a sample with a token that was added to the tokenizer, and not to the model."""
    added = encoder.tokenizer.added_tokens_decoder
    unknown = {id: token.content for id, token in added.items() if n_embeddings and id >= n_embeddings}
    if not unknown:
        return
    pattern, seen = re.compile("|".join(map(re.escape, unknown.values()))), set()
    for sample in samples:
        if sample.images:  # A vision model may embed its image tokens elsewhere.
            continue
        answers = _answers(sample, form)
        prompt = [{"role": "", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
        messages = [*prompt, *(message for answer in answers for message in answer)]
        key = frozenset((message["role"], *set(pattern.findall(str(message)))) for message in messages)
        if key not in seen:
            seen.add(key)
            [ids] = encoder.for_row(sample).encode_whole([sample.prompt])
            ids += [id for answer in answers for id in encoder.demonstration(sample, [], answer).ids]
            if token := next((unknown[id] for id in ids if id in unknown), None):
                raise UsageError(
                    f"The tokens of {named(sample)} include {token}, which the tokenizer has and the model's "
                    f"{n_embeddings} embeddings lack. Remove it from the data or the chat template, or save the "
                    "model after resize_token_embeddings."
                )


def _answers(sample: Sample, form: Form) -> Sequence[Sequence[Message]]:
    """Lists the answers that may be trained on. A held-out ground truth may be meant only for a reward."""
    if form != "answers":
        return pair_of(sample) if form == "pairs" else ()
    truth = sample.ground_truth
    several = isinstance(truth, list | tuple) and not is_chat(truth)
    references = (
        [{"role": "assistant", "content": each}] if isinstance(each, str) else [each] if type(each) is dict else each
        for each in (truth if several else [truth])
    )
    return [answer for answer in references if is_chat(answer) and answer[0]["role"] == "assistant"]


def _shape(prompt: Sequence[Message], answer: Sequence[Message]) -> Hashable:
    """Returns which kinds of message follow which. Long chats seldom share roles, but mostly share these pairs."""
    kinds = ["start", *map(_kind, prompt), "answer", *((is_learnt(turn), _kind(turn)) for turn in answer), "end"]
    return frozenset(pairwise(kinds))


def _kind(message: Message) -> Hashable:
    content = message.get("content")
    if len(message) == 2 and type(content) is str and content and "think>" not in content:
        return message["role"]
    parts = [] if isinstance(content, str | None) else content
    texts = reasoning.THINK_TAG.split(text_of(message))
    return (
        message["role"],
        (*texts[1::2], *(bool(text.strip()) for text in texts[::2])),
        (min(len(parts), 3), any(map(is_image, parts))),
        min(len(message.get("tool_calls") or ()), 3),
        tuple(bool(message.get(key)) for key in (*reasoning.KEYS, *_OLMO_KEYS)),
    )


def _check_tools_can_run(tools: Any, chats: ChatEncoder, sample: Sample) -> None:
    own = tool_names(chats.template.schemas)
    if own and (others := [name for name in tool_names(tools) if name not in own]):
        raise doubtful(f"The column tools of {named(sample)} has {others[0]}, which is not among env.tools.")


def _check_sample(
    sample: Sample,
    chats: ChatEncoder,
    prompt: Sequence[Message],
    answer: Sequence[Message],
    tools: list[str],
    *,
    as_one_text: bool,
) -> None:
    if not sample.images and any(is_image(part) for message in prompt for part in _parts(message)):
        advice = "Put its images in the column images, or name their column in data.images."
        raise doubtful(f"A message of {named(sample)} has an image part, but the sample has no images. {advice}")
    for role in {message["role"] for message in [*prompt, *answer]} - USUAL_ROLES:
        if not re.search(f"['\"]{re.escape(role)}['\"]", chats.template.source):
            advice = "Rename it in data.map."
            raise doubtful(
                f"A message of {named(sample)} has the role {role!r}, which the chat template does not know. {advice}"
            )
    if as_one_text and not chats.template.source:
        return
    try:
        lost = _left_out(chats, prompt, answer, tools, as_one_text=as_one_text)
    except UsageError as error:
        raise UsageError(f"Cannot render {named(sample)}. {error}") from error
    if lost:
        advice = "Rewrite the row in data.map, or give another template in model.chat_template."
        raise doubtful(f"In {named(sample)}, the chat template leaves out {lost[0]}. {advice}")


def _left_out(
    chats: ChatEncoder, prompt: Sequence[Message], answer: Sequence[Message], tools: list[str], *, as_one_text: bool
) -> list[str]:
    """Describes each part of a chat that the template omits. Reasoning in context-only turns may be omitted."""
    messages, marks = [*prompt, *answer], _Marks()
    learnt = [len(prompt) + index for index, message in enumerate(answer) if is_learnt(message)]
    written = {*learnt[-1:]} if as_one_text else {*learnt, *[len(prompt) - 1] * chats.template.continues(prompt)}
    messages = messages[: learnt[-1] + 1] if learnt else messages
    marked = [marks.message(message, index, index in written) for index, message in enumerate(messages)]
    text = chats.template.whole(marked) if as_one_text else chats.text(marked[: len(prompt)], marked[len(prompt) :])
    required = marks.required | {name: f"the tool {name}" for name in tools}
    return [description for mark, description in required.items() if mark not in text]


def _parts(message: Message) -> Sequence[Any]:
    return content if isinstance(content := message.get("content"), list | tuple) else ()


class _Marks:
    """Replaces the texts of messages with markers, and describes each marker that must be rendered."""

    def __init__(self) -> None:
        self.required: dict[str, str] = {}
        self._place = ""

    def message(self, message: Message, index: int, is_written: bool) -> Message:
        """Marks a message. Its reasoning is required only if the turn `is_written` by the model."""
        self._place = f"message {index + 1} ({message['role']}{', with tool calls' * bool(message.get('tool_calls'))})"
        is_history = message["role"] == "assistant" and not is_written
        marked = {**message} | {key: self._new(what) for key, what in _OLMO_KEYS.items() if message.get(key)}
        if reasoning.reasoning_of(message).strip() and not is_history:
            marked |= dict.fromkeys(reasoning.KEYS, self._new("the reasoning"))
        if isinstance(content := message.get("content"), str):
            marked["content"] = self._text(content, is_history)
        elif content:
            marked["content"] = [
                part
                if is_image(part)
                else {"type": "text", "text": self._text(text_of({"content": [part]}), is_history)}
                for part in content
            ]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, number) for number, call in enumerate(calls, 1)]
        return marked

    def _new(self, what: str) -> str:
        mark = f"rl4textMark{len(self.required)}x"
        self.required[mark] = f"{what} of {self._place}"
        return mark

    def _text(self, text: str, is_history: bool) -> str:
        """Marks the texts around think tags, and keeps the tags, since templates act on them."""
        thought, tag, rest = text.rpartition("</think>")
        thought = thought if is_history else "".join(self._between_tags(thought, "the reasoning"))
        return thought + tag + "".join(self._between_tags(rest, "the text"))

    def _between_tags(self, text: str, what: str) -> Iterator[str]:
        for index, piece in enumerate(reasoning.THINK_TAG.split(text)):
            yield piece if index % 2 or not piece.strip() else self._new(what)

    def _call(self, call: Any, number: int) -> Any:
        what = f"call {number}"
        function = {"name": self._new(what), "arguments": {self._new(what): self._new(what)}}
        return {**call, "function": function} if "function" in call else {**call, **function}
