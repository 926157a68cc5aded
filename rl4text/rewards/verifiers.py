"""What the `verifiers` library gives a reward function: a row's parts up to 0.1, and a `task` and `trace` since."""

import json
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from rl4text.data.sources.cells import spelt_out
from rl4text.rewards import trl_chats
from rl4text.rewards.builtin._thinking import without_reasoning
from rl4text.types import Completion, Message, content_text

_NOT_A_TEXT = (
    "completion is a list of messages in a function that takes answer or info, as in verifiers. "
    "For the text, name the parameter ground_truth or meta instead."
)


class _Messages(list[Message]):
    """Refuses to be compared with a text, which would score 0 in silence for a function that expected one."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            raise TypeError(_NOT_A_TEXT)
        return super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            raise TypeError(_NOT_A_TEXT)
        return super().__eq__(other)


def _prompt(completion: Completion) -> list[Message]:
    prompt = completion.sample.prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _completion(completion: Completion) -> list[Message]:
    later = completion._episode_messages
    return _Messages(later if len(later) > 1 else [{"role": "assistant", "content": trl_chats.decoded(completion)}])


def _answer(completion: Completion) -> Any:
    sample = completion.sample
    return sample.meta.get("answer", "") if sample.ground_truth is None else sample.ground_truth


def _info(completion: Completion) -> Any:
    info = completion.sample.meta.get("info")
    return (spelt_out(info) if isinstance(info, str) else info) or {}


def _task(completion: Completion) -> SimpleNamespace:
    sample = completion.sample
    answer = {} if sample.ground_truth is None else {"answer": sample.ground_truth}
    return SimpleNamespace(**{**sample.meta, **answer, "prompt": sample.prompt, "prompt_text": sample.prompt_text})


def _as_object(message: Message) -> SimpleNamespace:
    def call_of(given: Mapping[str, Any]) -> SimpleNamespace:
        name, arguments = given["function"]["name"], given["function"]["arguments"]
        return SimpleNamespace(id=given.get("id"), name=name, arguments=json.dumps(arguments, ensure_ascii=False))

    calls = [call_of(call) for call in message.get("tool_calls") or ()]
    return SimpleNamespace(**{"content": None, "reasoning_content": None, **message, "tool_calls": calls or None})


def _trace(completion: Completion) -> SimpleNamespace:
    later = [_as_object(message) for message in _completion(completion)]
    turns = [message for message in later if message.role == "assistant"]
    return SimpleNamespace(
        task=SimpleNamespace(data=_task(completion)),
        messages=[*map(_as_object, _prompt(completion)), *later],
        assistant_messages=turns,
        tool_messages=[message for message in later if message.role == "tool"],
        last_message=later[-1],
        last_reply=without_reasoning(content_text(turns[-1].content), finished=completion.finished).strip(),
        num_turns=len(turns),
        is_truncated=not completion.finished,
        state=SimpleNamespace(**completion.state),
        info={},
    )


def _state(completion: Completion) -> dict[str, Any]:
    row = {"prompt": _prompt(completion), "completion": _completion(completion), "info": _info(completion)}
    return {**row, "answer": _answer(completion), **completion.state}


GETTERS: Mapping[str, Callable[[Completion], Any]] = {
    "prompt": _prompt,
    "completion": _completion,
    "answer": _answer,
    "info": _info,
    "state": _state,
}
IF_NAMED: Mapping[str, Callable[[Completion], Any]] = {
    "task": _task,
    "trace": _trace,
    "self": lambda completion: SimpleNamespace(data=_task(completion)),
}
