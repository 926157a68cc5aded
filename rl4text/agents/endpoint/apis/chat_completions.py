"""OpenAI's Chat Completions. Reasoning is in `reasoning_content`, as with vLLM and DeepSeek."""

import json
from collections.abc import Iterator

from rl4text.agents.endpoint.apis import common
from rl4text.agents.endpoint.apis.common import ChatAnswer, ChatRequest, Json
from rl4text.data.chats.reasoning import reasoning_of
from rl4text.types import Message

_NEUTRAL = {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"], "repetition_penalty": 1} | {
    key: None
    for keys in (
        "frequency_penalty presence_penalty logit_bias logprobs top_logprobs functions audio web_search_options",
        "structured_outputs guided_json guided_regex guided_choice guided_grammar bad_words min_tokens",  # vLLM's own.
    )
    for key in keys.split()
}

error = common.openai_error


def read(body: Json) -> ChatRequest:
    common.refuse_unless_neutral(body, _NEUTRAL)
    if not isinstance(body.get("stream_options") or {}, dict):  # `events` reads it after the turn has been recorded.
        raise common.Refusal("stream_options should be an object.")
    return ChatRequest(
        [_message(message) for message in body["messages"]],
        [common.tool_schema(tool.get("type"), tool.get("function", {})) for tool in body.get("tools") or ()],
        common.max_tokens(body, "max_completion_tokens") or common.max_tokens(body, "max_tokens"),
        common.stop_texts(body, "stop"),
        common.max_calls(body.get("tool_choice"), are_parallel=body.get("parallel_tool_calls")),
        _template_options(body.get("chat_template_kwargs") or {}),
        continues=bool(body.get("continue_final_message")),  # This key is vLLM's extension of the API.
    )


def write(answer: ChatAnswer, body: Json) -> Json:
    message: Json = {"role": "assistant", "content": (answer.content or None) if answer.calls else answer.content}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    for call in answer.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    ending = "length" if answer.is_cut else "tool_calls" if answer.calls else "stop"
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": "chat.completion",
        "created": answer.created,
        "model": body.get("model", common.MODEL),
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": answer.n_prompt_tokens,
            "completion_tokens": answer.n_tokens,
            "total_tokens": answer.n_prompt_tokens + answer.n_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.n_cached_tokens},
        },
    }


def events(answer: ChatAnswer, body: Json) -> Iterator[Json | str]:
    chunk: Json = write(answer, body) | {"object": "chat.completion.chunk"}
    [choice], usage = chunk.pop("choices"), chunk.pop("usage")
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    yield chunk | {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield chunk | {"choices": [], "usage": usage}
    yield "[DONE]"


def _message(given: Json) -> Message:
    if given["role"] == "tool":
        return common.tool_message(given["tool_call_id"], given.get("content"))
    if given["role"] != "assistant":
        return common.message(given["role"], given.get("content"))
    calls = [
        common.tool_call(call["function"]["name"], call["function"].get("arguments"), call.get("id"))
        for call in given.get("tool_calls") or ()
    ]
    return common.assistant_message(given.get("content"), calls, reasoning_of(given))


def _template_options(given: Json) -> Json:
    """Only the switches for reasoning pass, as `apply_chat_template`'s other arguments could replace the template."""
    for key in given.keys() - {"enable_thinking", "thinking", "reasoning_effort"}:
        raise common.unsupported(f"chat_template_kwargs.{key:.80}. Set it in data.chat_template_kwargs")
    return given
