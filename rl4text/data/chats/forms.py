"""How each family of models writes its tool calls, as fields of a response template for `parse_response`."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars.)

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Form(NamedTuple):
    marker: str
    """Stands in every call, so one that is left among the content is malformed."""
    calls: dict[str, Any]
    """The field `tool_calls`."""
    channels: dict[str, Any] = {}
    """Other fields, for a form that has headers for its reasoning or content."""
    read: Callable[[Any], list[Any]] = lambda call: [call]
    """From one match of `calls` to its calls, each with `name` and `arguments`."""
    quotes_strings: bool = True
    """Where it does not, only the tool's schema tells the text `1` from the number."""

    @property
    def response_template(self) -> dict[str, Any]:
        fields = {"content": _TEXT, "tool_calls": {"repeats": True, **self.calls}, **self.channels}
        return {"start_anchor_pattern": r"\Z", "fields": fields}


def literal(text: str) -> Any:
    """A value in JSON or in Python, or else the text as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _value(ast.parse(text.strip(), mode="eval").body)
    return text


def _python_calls(text: str) -> list[Any]:
    """`[f(a=1), g()]`, or a call on each line."""
    module = ast.parse(_with_escaped_newlines(text.strip()))
    expressions = [statement.value if isinstance(statement, ast.Expr) else statement for statement in module.body]
    nodes = [item for node in expressions for item in (node.elts if isinstance(node, ast.List | ast.Tuple) else [node])]
    return [
        {"name": ast.unparse(node.func), "arguments": {keyword.arg: _value(keyword.value) for keyword in node.keywords}}
        if isinstance(node, ast.Call) and not node.args and all(keyword.arg for keyword in node.keywords)
        else None
        for node in nodes
    ]


def _with_escaped_newlines(code: str) -> str:
    """Some templates put a string between quotes as it is."""
    return _STRING.sub(lambda string: string[0].replace("\n", r"\n").replace("\r", r"\r"), code)


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _gemma_call(call: dict[str, str]) -> list[Any]:
    """JSON with bare keys, strings that `<|"|>` encloses with no escapes, and at times Python's None."""
    parts = call["arguments"].split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [re.sub(r'(?<=[{,])\s*([^"{}\[\],:]+?)\s*:', r'"\1":', part) for part in parts[::2]]
    return [{**call, "arguments": literal("".join(parts))}]


def _json(opening: str, closing: str) -> dict[str, Any]:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED}


def _tags(marker: str, opening: str, argument: str, closing: str, **channels: Any) -> Form:
    """Describes a form with a pair of tags for each argument. A call with an unclosed one is malformed."""
    pattern, start = re.compile(argument, re.DOTALL), re.compile(argument.partition("(?P<key>")[0])

    def read(call: dict[str, str]) -> list[Any]:
        arguments = {found["key"]: found["value"] for found in pattern.finditer(call["arguments"])}
        is_whole = not pattern.sub("", call["arguments"]).strip() and not any(map(start.search, arguments.values()))
        return [{**call, "arguments": arguments}] * is_whole

    return Form(marker, _json(opening, closing) | {"content": "text"}, channels, read, quotes_strings=False)


def _invoke(marker: str, prefix: str, **channels: Any) -> Form:
    return _tags(
        marker,
        rf'(?:<{prefix}\w*calls>\s*)?<{prefix}invoke name="{_NAME}">',
        rf'<{prefix}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{prefix}parameter>',
        rf"</{prefix}invoke>\s*(?:</{prefix}\w*calls>)?",
        **channels,
    )


def _channels(closing: str, **openings: str) -> dict[str, Any]:
    return {name: {"open_pattern": opening, "close": closing, **_TEXT} for name, opening in openings.items()}


_STRING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_TEXT = {"repeats": True, "join": "", "content_args": {"strip": False}}
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"name": "{name}", "arguments": "{content}"}

FORMS = {
    "Qwen3-Coder, Qwen3.5, Nemotron": _tags(
        "<tool_call>",
        rf"<tool_call>\s*<function={_NAME}>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        r"</function>\s*(?:</tool_call>|\Z)",
    ),
    "GLM, Laguna": _tags(
        "<tool_call>",
        rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        r"<arg_key>\s*(?P<key>[^<]+?)\s*</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        r"</tool_call>",
    ),
    "Mistral": Form(
        "[TOOL_CALLS]", _json(rf"\[TOOL_CALLS\]\s*{_NAME}\s*(?:\[CALL_ID\]\s*\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])")
    ),
    "Mistral 7B, Mistral NeMo": Form("[TOOL_CALLS]", {"open": "[TOOL_CALLS]", "content": "json"}, read=list),
    "GPT-OSS": Form(
        "to=functions.",
        # The recipient stands before the channel or after it.
        _json(rf"to=(?:functions\.)?{_NAME}(?:<\|(?:channel|constrain)\|>|[\w ])*<\|message\|>", r"<\|(?:call|end)\|>"),
        _channels(
            "<|end|>",
            content=r"<\|channel\|>(?:final|commentary)<\|message\|>",
            reasoning_content=r"<\|channel\|>analysis<\|message\|>",
        ),
    ),
    "LFM2, LFM2.5": Form(
        "<|tool_call_start|>", {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>"}, read=_python_calls
    ),
    "OLMo 3": Form("<function_calls>", {"open": "<function_calls>", "close": "</function_calls>"}, read=_python_calls),
    "Gemma 4": Form(
        "<|tool_call>",
        _json(rf"<\|tool_call>\s*call:{_NAME}", r"<tool_call\|>") | {"content": "text"},
        _channels("<channel|>", reasoning_content=r"<\|channel>thought\n"),
        read=_gemma_call,
    ),
    "DeepSeek-V3, DeepSeek-R1": Form(
        "<｜tool▁call▁begin｜>",
        _json(
            rf"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\s*```json)",
            r"(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
        ),
    ),
    "DeepSeek-V4": _invoke("｜DSML｜", "｜DSML｜ ?"),
    "Muse": _invoke(
        "<atem:",
        "atem:",
        **_channels(
            "<|eom|>", content=r"to=(?:user|commentary)<\|message\|>", reasoning_content=r"to=self<\|message\|>"
        ),
    ),
    "Inkling": Form(
        "<|content_invoke_tool_json|>",
        {
            "open": "<|content_invoke_tool_json|>",
            "close": "<|end_message|>",
            "content": "json",
            "transform": {"name": "{content.name}", "arguments": "{content.args}"},
        },
        _channels("<|end_message|>", content=r"<\|content_text\|>", reasoning_content=r"<\|content_thinking\|>"),
    ),
    "Llama 3.1": Form(
        "<|python_tag|>",
        # The whole turn is the call. An answer in JSON has a name at times, but no parameters.
        {
            "open_pattern": r'^\s*(?:<\|python_tag\|>\s*)?(?=\{(?=.*"name"\s*:).*"(?:parameters|arguments)"\s*:)',
            "content": "json",
        },
    ),
}
