"""Anthropic's Messages."""

import json
from collections.abc import Iterator

from rl4text.agents.endpoint.apis import common
from rl4text.agents.endpoint.apis.common import ChatAnswer, ChatRequest, Json, Refusal
from rl4text.types import Message

_NEUTRAL = dict.fromkeys(["output_format", "output_config.format", "container", "mcp_servers"])
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def read(body: Json) -> ChatRequest:
    forced = {"output_config.format": (body.get("output_config") or {}).get("format")}
    common.refuse_unless_neutral(body | forced, _NEUTRAL)
    choice = body.get("tool_choice") or {}
    return ChatRequest(
        [message for given in body["messages"] for message in _messages(given)],
        [
            common.tool_schema(None if tool.get("type") == "custom" else tool.get("type"), tool, "input_schema")
            for tool in body.get("tools") or ()
        ],
        common.max_tokens(body, "max_tokens"),
        common.stop_texts(body, "stop_sequences"),
        common.max_calls(choice.get("type"), are_parallel=not choice.get("disable_parallel_tool_use")),
        instructions=common.text_of(body.get("system")),
        continues=True,
    )


def write(answer: ChatAnswer, body: Json) -> Json:
    blocks: list[Json] = []
    if answer.reasoning:
        blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": answer.id})
    if answer.content or not answer.calls:
        blocks.append({"type": "text", "text": answer.content})
    blocks += ({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in answer.calls)
    ending = "tool_use" if answer.calls else "stop_sequence" if answer.stop else "end_turn"
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", common.MODEL),
        "content": blocks,
        "stop_reason": "max_tokens" if answer.is_cut else ending,
        "stop_sequence": answer.stop,
        "usage": {"input_tokens": answer.n_prompt_tokens, "output_tokens": answer.n_tokens},
    }


def events(answer: ChatAnswer, body: Json) -> Iterator[Json]:
    whole = write(answer, body)
    ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    empty = {"content": [], "usage": whole["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
    yield {"type": "message_start", "message": whole | empty}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            start = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}]
        else:
            texts = {key: text for key, text in block.items() if key != "type"}
            start = block | dict.fromkeys(texts, "")
            deltas = [{"type": f"{key}_delta", key: text} for key, text in texts.items()]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def error(refusal: Refusal) -> Json:
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _messages(given: Json) -> Iterator[Message]:
    """A user's message here may hold tools' results, each of which is a message for a chat template."""
    content = given["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content

    def of_type(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    rest = [block for block in blocks if block["type"] not in ("thinking", "tool_use", "tool_result")]
    if given["role"] == "assistant":
        calls = [common.tool_call(block["name"], block["input"], block["id"]) for block in of_type("tool_use")]
        yield common.assistant_message(rest, calls, "\n".join(block["thinking"] for block in of_type("thinking")))
        return
    yield from (common.tool_message(block["tool_use_id"], block.get("content")) for block in of_type("tool_result"))
    if rest:
        yield common.message(given["role"], rest)
