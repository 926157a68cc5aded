"""What the model is told about a tool: a JSON schema that was given, or one made from a function's signature."""

import contextlib
import functools
import inspect
import re
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo

from rl4text.errors import UsageError
from rl4text.rewards.functions import name_of
from rl4text.workers.deadlines import Timer

_KNOWN_TO_TRANSFORMERS = (str, int, float, bool, type(None), list, tuple, dict, Any)
_REFERENCE = re.compile(r"'#/\$defs/([^']+)'")
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")
"""OpenAI, Anthropic and MCP each have their own name for the schema of a tool's arguments."""


class ServerTool(NamedTuple):
    """A tool that a server runs, and whose arguments the server checks."""

    schema: dict[str, Any]
    call: Callable[[dict[str, Any], Timer], Awaitable[Any]]
    """It gets the arguments and the call's timer. A `RunError` ends the episode, and the model sees any other error."""
    end_session: Callable[[float], None] = lambda wait: None
    """It is called when an episode ends, with the seconds for which it may block."""

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def standard_schema(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool's schema in the form that chat templates expect, from OpenAI's, Anthropic's or MCP's form."""
    function = given["function"] if isinstance(given.get("function"), Mapping) else given
    if not isinstance(name := function.get("name"), str):
        raise UsageError("A tool's schema needs a name, beside its description and parameters.")
    own: Any = next((function[key] for key in _PARAMETER_KEYS if function.get(key)), {})
    if not isinstance(own, Mapping) or "properties" in function:
        raise UsageError(f"The schema of {name} should have the JSON schema of its arguments under parameters.")
    definitions = own.get("$defs", {})
    parameters = _inlined({key: value for key, value in own.items() if key != "$defs"}, definitions, ())
    parameters |= {"$defs": definitions} if "'$ref'" in repr(parameters) else {}
    parameters = {"type": "object", "properties": {}} | parameters
    described = {"name": name, "description": function.get("description") or name, "parameters": parameters}
    return {"type": "function", "function": described}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns what the model may give, by name. A partial's keywords are the user's, and may be secrets."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UsageError(f"The tool {name_of(function)} has no signature. Wrap it in a function.") from None
    with contextlib.suppress(NameError):
        signature = inspect.signature(function, eval_str=True)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    free = [p for p in signature.parameters.values() if p.name not in fixed and not (fixed and p.kind is p.VAR_KEYWORD)]
    by_name = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p.kind is p.POSITIONAL_ONLY else p for p in free]
    return signature.replace(parameters=by_name)


def adapter_for(parameter: inspect.Parameter) -> TypeAdapter[Any]:
    """Returns what checks an argument. It takes anything, where the hint is missing or has no form in JSON."""
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    with contextlib.suppress(PydanticUserError):
        adapter: TypeAdapter[Any] = TypeAdapter(_with_field(hint, parameter.default))
        adapter.json_schema()
        return adapter
    return TypeAdapter(Any)


def schema_of(function: Callable[..., Any], name: str, signature: inspect.Signature) -> dict[str, Any]:
    """Returns transformers' schema where that can express the hints, and otherwise pydantic's."""
    from transformers.utils import chat_template_utils as hf

    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if inspect.isroutine(function) and not any(_needs_pydantic(_with_field(p.annotation, p.default)) for p in named):
        with contextlib.suppress(hf.DocstringParsingException, hf.TypeHintParsingException, NameError, TypeError):
            return hf.get_json_schema(function)
    described = function.func if isinstance(function, functools.partial) else function
    summary, notes, _ = hf.parse_google_format_docstring(inspect.getdoc(described) or "")
    schemas, shared = TypeAdapter.json_schemas([(p.name, "validation", adapter_for(p)) for p in named])
    definitions = shared.get("$defs", {})
    properties = {key: _inlined(schema, definitions, ()) for (key, _), schema in schemas.items()}
    for key, schema in properties.items():
        schema["description"] = (notes or {}).get(key) or schema.get("description", key)
    parameters = {"type": "object", "properties": properties, "required": [p.name for p in named if _is_required(p)]}
    if "'$ref'" in repr(properties):
        parameters["$defs"] = definitions
    return {"type": "function", "function": {"name": name, "description": summary or name, "parameters": parameters}}


def _with_field(hint: Any, default: Any) -> Any:
    return Annotated[hint, default] if isinstance(default, FieldInfo) else hint


def _is_required(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is parameter.empty


def _needs_pydantic(hint: Any) -> bool:
    """transformers drops annotations, and describes any class that it does not know as an object with no fields."""
    is_unknown = isinstance(hint, type) and hint not in _KNOWN_TO_TRANSFORMERS
    return is_unknown or typing.get_origin(hint) is Annotated or any(map(_needs_pydantic, typing.get_args(hint)))


def _inlined(schema: Any, definitions: Mapping[str, Any], within: tuple[str, ...]) -> Any:
    """Replaces each `$ref` by its definition, as many chat templates follow none. One that leads back is kept."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: _inlined(value, definitions, within) for key, value in schema.items()}
    if "propertyName" in own.get("discriminator", ()):  # Its mapping holds references too.
        del own["discriminator"]
    name = str(own.get("$ref")).removeprefix("#/$defs/")
    if name not in definitions or not _reached_from(name, definitions).isdisjoint(within):
        return own
    del own["$ref"]
    return _inlined(definitions[name], definitions, (*within, name)) | own


def _reached_from(name: str, definitions: Mapping[str, Any]) -> set[str]:
    """Returns `name`, and the names of all the definitions that it refers to, however indirectly."""
    reached, waiting = set[str](), {name}
    while waiting:
        reached |= waiting
        waiting = set(_REFERENCE.findall(repr([definitions.get(one) for one in waiting]))) - reached
    return reached
