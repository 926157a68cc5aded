"""A sample's images: opening them, and their place among its prompt's tokens."""

import ast
import contextlib
import hashlib
import io
import math
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rl4text.data.encoding.fields import Filled
from rl4text.errors import UsageError
from rl4text.support.imports import require
from rl4text.support.settings import listed
from rl4text.types import Message, Sample

PLACEHOLDER = "<image>"
"""Where an image stands in a message's text, as in verl's data."""


class ImageArrays(NamedTuple):
    """What the processor made of the images of a prompt or a reply, whose tokens lie from `start` to `stop`."""

    start: int
    stop: int
    pixels: dict[str, np.ndarray]
    marks: dict[str, np.ndarray]
    """Each of those tokens' type, for a model that asks for it. Text has the type 0."""
    digest: bytes
    """Of the pixels."""

    def moved(self, by: int) -> "ImageArrays":
        return self._replace(start=self.start + by, stop=self.stop + by)


class Pictured(list[int]):
    """Ids with images among them. A row's prompt also has the images that come later in the row."""

    def __init__(self, ids: Iterable[int], arrays: Iterable[ImageArrays]) -> None:
        super().__init__(ids)
        self.arrays = tuple(arrays)


def arrays_of(ids: Sequence[int]) -> tuple[ImageArrays, ...]:
    return ids.arrays if isinstance(ids, Pictured) else ()


def joined(parts: Sequence[Sequence[int]]) -> list[int]:
    """Returns the parts one after another, with the images of each."""
    ids, starts = np.concatenate(parts, dtype=np.int64, casting="unsafe").tolist(), accumulate(map(len, parts))
    arrays = [one.moved(start) for part, start in zip(parts, [0, *starts], strict=False) for one in arrays_of(part)]
    return Pictured(ids, arrays) if arrays else ids


def followed_by(prompt: Sequence[int], tokens: Sequence[int]) -> list[int]:
    return joined([prompt, tokens])


def part_of(ids: Sequence[int], start: int, stop: int | None = None) -> list[int]:
    """Returns a slice, with the images that lie wholly in it."""
    part = list(ids[start:stop])
    arrays = [one.moved(-start) for one in arrays_of(ids) if start <= one.start and one.stop <= start + len(part)]
    return Pictured(part, arrays) if arrays else part


def with_new_end(prompt: Sequence[int], start: int, tokens: Sequence[int]) -> list[int]:
    """Returns the prompt with these tokens of text in place of its own from `start` on."""
    return joined([part_of(prompt, 0, start), tokens])


@dataclass
class Prepared:
    """Some images as a model takes them."""

    placeholder_id: int
    tokens: list[dict[str, list[int]]]
    """For each image, the `input_ids` that take its placeholder's place, and any marks that go with them."""
    pixels: dict[str, np.ndarray]
    digest: bytes

    _latest: ClassVar[tuple[Any, list[Any], "Prepared"] | None] = None

    @classmethod
    def of(cls, sample: Sample, processor: Any) -> "Prepared":
        """The latest are kept, as each environment of a group draws the same sample."""
        images, latest = open_images(sample), cls._latest
        if latest is None or latest[0] is not processor or latest[1] != images:
            try:
                latest = cls._latest = processor, images, cls._by(processor, images)
            except ValueError as error:
                raise UsageError(f"The model's processor refuses the images of {named(sample)}: {error}") from None
        return latest[2]

    @classmethod
    def _by(cls, processor: Any, images: list[Any]) -> "Prepared":
        tokenizer = processor.tokenizer
        text = tokenizer.eos_token.join([processor.image_token] * len(images))
        arrays = dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="np"))
        arrays.pop("attention_mask", None)
        marks = {name: arrays.pop(name)[0] for name in list(arrays) if name.endswith(("input_ids", "type_ids"))}
        seams = [-1, *np.flatnonzero(marks["input_ids"] == tokenizer.eos_token_id), len(marks["input_ids"])]
        parts = [slice(seams[index] + 1, seams[index + 1]) for index in range(len(images))]
        tokens = [{name: row[part].tolist() for name, row in marks.items()} for part in parts]
        found = hashlib.sha256()
        for array in arrays.values():
            found.update(str(array.shape).encode())
            found.update(array.tobytes())
        return cls(tokenizer.convert_tokens_to_ids(processor.image_token), tokens, arrays, found.digest())

    @property
    def added_length(self) -> int:
        return sum(len(image["input_ids"]) - 1 for image in self.tokens)

    def into(self, ids: Sequence[int]) -> Pictured:
        """The prompt with each placeholder replaced by its image's tokens."""
        if (shown := ids.count(self.placeholder_id)) != len(self.tokens):
            raise UsageError(
                f"The chat template wrote {shown} image placeholders for a prompt with {len(self.tokens)} images."
            )
        rows: dict[str, list[int]] = {name: [] for name in self.tokens[0]}
        images = iter(self.tokens)
        for id in ids:
            image = next(images) if id == self.placeholder_id else {"input_ids": [id]}
            for name, row in rows.items():
                row += image.get(name, [0])
        expanded, n_after = rows.pop("input_ids"), ids[::-1].index(self.placeholder_id)
        start, stop = ids.index(self.placeholder_id), len(expanded) - n_after
        marks = {name: np.array(row[start:stop]) for name, row in rows.items()}
        return Pictured(expanded, [ImageArrays(start, stop, self.pixels, marks, self.digest)])


def open_images(sample: Sample, *, header_only: bool = False) -> list[Any]:
    """As PIL images in RGB, upright and on white."""
    require("PIL", "vision")
    from PIL import Image, ImageOps

    opened = []
    for number, given in enumerate(sample.images, 1):
        source = _source(given)
        if isinstance(source, str) and "://" in source:
            raise UsageError(f"Image {number} of {named(sample)} is a URL ({source}). Download it, and give its path.")
        try:
            image = Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source
            image = image if isinstance(image, Image.Image) else Image.open(Path(image))
            if not header_only:
                image = _in_8_bits(ImageOps.exif_transpose(image)).convert("RGBA")
                opened.append(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
        except Exception as error:  # Each format's decoder raises its own kinds.
            shown = source if isinstance(source, str | os.PathLike) else reprlib.repr(source)
            raise UsageError(f"Image {number} of {named(sample)} cannot be read ({shown}): {error}") from None
    return opened


def _in_8_bits(image: Any) -> Any:
    """Pillow's own conversion clips deeper values, and so turns a scan white."""
    from PIL import Image

    if image.mode in ("I", "F") and image.getextrema()[1] > 255:
        raise ValueError("its 32-bit values have no known range. Save it with 8 or 16 bits.")
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I;16") else image


def in_cell(cell: Any, folder: str) -> list[Any]:
    """The images in a row's cell, with paths made absolute. A table spells a list out, as JSON or pandas does."""
    if isinstance(cell, str) and cell.strip().startswith("["):
        with contextlib.suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell.strip())
    images = []
    for given in listed(cell):
        source = _source(given)
        if not isinstance(source, str):
            images += [] if source is None or (isinstance(source, float) and math.isnan(source)) else [given]
        elif path := source.strip():
            local = Path(path.replace("\\", "/"))
            local = local.expanduser() if local.parts[:1] == ("~",) else Path(folder, local).absolute()
            path = path if "://" in path else str(local)
            images.append({"path": path} if isinstance(given, Mapping) else path)  # A TRL reward gets these opened.
    return images


def digest(images: Sequence[Any], *, movable: bool = False) -> str:
    """Equal for equal images. A file counts by its path or, if its folder is `movable`, by its name."""
    found = hashlib.sha256()
    for source in map(_source, images):
        source = Path(source).name if movable and isinstance(source, str | os.PathLike) else source
        data = source.tobytes() if hasattr(source, "tobytes") else source
        data = data if isinstance(data, bytes) else str(data).encode(errors="replace")
        found.update(hashlib.sha256(data).digest())
    return found.hexdigest() if images else ""


def chat_with_images(sample: Sample) -> list[Message]:
    """The prompt with a part for each image. Where it places none, they open the first message of the user."""
    given = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
    chat = [{**message, "content": _parts(message.get("content") or "")} for message in given]
    placed = sum(part["type"] == "image" for message in chat for part in message["content"])
    if placed == 0 and sample.images:
        first = next((message for message in chat if message["role"] == "user"), chat[0])
        first["content"][:0] = [{"type": "image"}] * len(sample.images)
    elif placed != len(sample.images):
        problem = f"The prompt of {named(sample)} has {placed} image placeholders, but {len(sample.images)} images."
        raise UsageError(f"{problem} Put its images in the column images, or name their column in data.images.")
    return list(chat)


def _parts(content: Any) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        texts = (part["text"] if part.get("type") == "text" else PLACEHOLDER for part in content)
        return [part for text in texts for part in _parts(text)]
    parts: list[dict[str, Any]] = []
    for piece in _between_placeholders(content):
        parts += [{"type": "text", "text": piece}] * bool(piece) + [{"type": "image"}]
    return parts[:-1]


def _between_placeholders(text: str) -> Sequence[str]:
    """A filled template's pieces still know which of their text a cut may shorten."""
    if not isinstance(text, Filled):
        return text.split(PLACEHOLDER)
    pieces: list[list[str]] = [[]]  # In each, the template's own text and fields take turns.
    for fixed, field in zip_longest(text.fixed, text.fields, fillvalue=""):
        for segment, opening in (fixed, []), (field, [""]):
            first, *others = segment.split(PLACEHOLDER)
            pieces[-1].append(first)
            pieces += [[*opening, other] for other in others]
    return [Filled((*piece[::2], "")[: len(piece) // 2 + 1], tuple(piece[1::2])) for piece in pieces]


def _source(image: Any) -> Any:
    """Parquet files and Hugging Face data sets keep an image as a mapping."""
    if isinstance(image, Mapping):
        return next((image[key] for key in ("bytes", "path", "image") if image.get(key) is not None), image)
    return image


def named(sample: Sample) -> str:
    return f"the sample {sample.prompt_text[:40]!r}" if sample.id is None else f"sample {sample.id}"
