"""OpenAI's Responses."""

import json
from collections.abc import Iterator, Sequence

from rl4text.agents.endpoint.apis import common
from rl4text.agents.endpoint.apis.common import ChatAnswer, ChatRequest, Json
from rl4text.types import Message

_NEUTRAL = dict.fromkeys(["background", "conversation", "prompt", "context_management", "top_logprobs"])
_PREFIX = "resp_"

error = common.openai_error


def read(body: Json) -> ChatRequest:
    common.refuse_unless_neutral(body, _NEUTRAL)
    text_format = (body.get("text") or {}).get("format")
    common.refuse_unless_neutral({"text.format": text_format}, {"text.format": {"type": "text"}})
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    return ChatRequest(
        list(_messages(items)),
        [common.tool_schema(tool["type"], tool) for tool in body.get("tools") or ()],
        common.max_tokens(body, "max_output_tokens"),
        max_calls=common.max_calls(body.get("tool_choice"), are_parallel=body.get("parallel_tool_calls")),
        instructions=common.text_of(body.get("instructions")),
        previous_id=(body.get("previous_response_id") or "").removeprefix(_PREFIX) or None,
    )


def write(answer: ChatAnswer, body: Json) -> Json:
    return {
        "id": _PREFIX + answer.id,
        "object": "response",
        "created_at": answer.created,
        "model": body.get("model", common.MODEL),
        "status": "incomplete" if answer.is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut else None,
        "error": None,
        "output": list(_output(answer)),
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": answer.n_prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.n_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.n_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.n_prompt_tokens + answer.n_tokens,
        },
    }


def events(answer: ChatAnswer, body: Json) -> Iterator[Json]:
    response = write(answer, body)
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    stream: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        stream += ((kind, event | {"output_index": index}) for kind, event in _item_events(item))
    for number, (kind, event) in enumerate([*stream, (response["status"], {"response": response})]):
        yield {"type": f"response.{kind}", "sequence_number": number, **event}


def _messages(items: Sequence[Json]) -> Iterator[Message]:
    """One turn of the model's is several items: its reasoning, its text and its calls."""
    turn: dict[str, list[Json]] = {}
    for item in items:
        kind = item.get("type", "message")
        is_models = kind in ("reasoning", "function_call") or (kind == "message" and item["role"] == "assistant")
        if turn and (not is_models or (kind in turn and kind != "function_call")):
            yield _turn(turn)
            turn = {}
        if is_models:
            turn.setdefault(kind, []).append(item)
        elif kind == "message":
            yield common.message(item["role"], item["content"])
        elif kind == "function_call_output":
            yield common.tool_message(item["call_id"], item["output"])
        else:
            raise common.unsupported(f"input of the type {kind!r:.80}")
    if turn:
        yield _turn(turn)


def _turn(items: dict[str, list[Json]]) -> Message:
    [thought], [said] = items.get("reasoning", [{}]), items.get("message", [{}])
    calls = [common.tool_call(one["name"], one["arguments"], one["call_id"]) for one in items.get("function_call", ())]
    return common.assistant_message(said.get("content"), calls, thought.get("content") or thought.get("summary"))


def _output(answer: ChatAnswer) -> Iterator[Json]:
    if answer.reasoning:
        part: Json = {"type": "reasoning_text", "text": answer.reasoning}
        yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [part]}
    if answer.content or not answer.calls:
        part = {"type": "output_text", "text": answer.content, "annotations": [], "logprobs": []}
        status = "incomplete" if answer.is_cut else "completed"
        yield {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "status": status, "content": [part]}
    for index, call in enumerate(answer.calls):
        fields = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        yield {"type": "function_call", "id": f"fc_{answer.id}{index}", "status": "completed", **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    where = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"arguments": item["arguments"], "name": item["name"]}
    else:
        [part], where = item["content"], where | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
