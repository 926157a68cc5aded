"""A chat message's content as text."""

from collections.abc import Mapping
from typing import Any


def content_text(content: Any, kind: str = "text") -> str:
    """The content itself or, of a list of parts, the parts of that kind."""
    if not isinstance(content, list | tuple):
        return str(content or "")
    parts = (part if isinstance(part, Mapping) else {"text": part} for part in content)
    return "".join(str(part.get(kind) or "") for part in parts if str(part.get("type", kind)).endswith(kind))
