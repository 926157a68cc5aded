"""What a tool's result shows the model: a text, or texts and images."""

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.data.encoding.images import open_images
from rl4text.types import Message, Sample, content_text

Content = str | list[dict[str, Any]]
"""A text or, where there are images, a list of parts as transformers has them."""

UNSEEN = "(An image, which cannot be shown.)"


def as_content(result: Any) -> Content:
    """Returns what a tool's result shows the model. Anything but a text, an image or a list of parts becomes JSON."""
    if isinstance(result, str):
        return result
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_image, items)):
        return [_as_part(item) for item in items]
    if items is result and items and all(map(_is_text_part, items)):
        return content_text(items)
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(result, ensure_ascii=False)
    return str(result)


def images_in(messages: Sequence[Message]) -> list[Any]:
    lists = (message["content"] for message in messages if not isinstance(message["content"], str))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def without_pixels(message: Message, *, is_seen: bool) -> Message:
    """Returns a result as the transcript keeps it: with a bare part for each image, or else with a note."""
    if isinstance(message["content"], str):
        return message
    stand_in = {"type": "image"} if is_seen else {"type": "text", "text": UNSEEN}
    parts = [stand_in if part["type"] == "image" else part for part in message["content"]]
    return {**message, "content": parts if is_seen else content_text(parts)}


def _is_image(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") == "image" and "image" in item
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(item, pillow.Image)


def _is_text_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() == {"type", "text"} and item["type"] == "text"


def _as_part(item: Any) -> dict[str, Any]:
    if _is_image(item):
        return {"type": "image", "image": open_images(Sample("a tool's result", images=[item]))[0]}
    return {"type": "text", "text": str(item["text"]) if _is_text_part(item) else content_text(as_content(item))}
