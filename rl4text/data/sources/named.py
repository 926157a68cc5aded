"""A config's sources, each with its name and the settings by which it is read."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from rl4text.data.settings import COLUMN_KEYS, HUB, REASONING_GYM, SECTION_KEYS, DataSettings, Source, sources_in
from rl4text.support.settings import SettingError


class NamedSource(NamedTuple):
    name: str
    key: tuple[str | int, ...]
    """Where it stands in the config."""
    source: Source
    settings: DataSettings
    """With its own keys."""


def named_sources(settings: DataSettings, side: str) -> list[NamedSource]:
    """Lists those of `train` or `eval`. One of the latter takes what it leaves unset from its namesake in `train`."""
    namesakes = {one.name: one.source for one in named_sources(settings, "train")} if side == "eval" else {}
    sources, found = sources_in(given := getattr(settings, side)), []
    for index, (name, source) in enumerate(zip(_short_names(sources), sources, strict=True)):
        key = ("data", side, source.name or index) if isinstance(given, list) else ("data", side)
        if name in namesakes:
            for section, own in source.given("env", "rewards").items():
                if own != getattr(namesakes[name], section):
                    problem = (
                        f"differs from that of {name} in data.train. Leave it out, or give this source another name."
                    )
                    raise SettingError([*key, section], f"{{key}} {problem}")
            keys = *COLUMN_KEYS, *SECTION_KEYS
            source = source.model_copy(update=namesakes[name].given(*keys) | source.given(*keys))
        found.append(NamedSource(name, key, source, settings.of_source(source, *key)))
    return found


def all_sources(settings: DataSettings) -> list[NamedSource]:
    return [*named_sources(settings, "train"), *named_sources(settings, "eval")]


def all_settings(settings: DataSettings) -> list[DataSettings]:
    """Lists each way in which the config makes samples of rows."""
    return [one.settings for one in all_sources(settings)] or [settings]


def has_own_keys(settings: DataSettings) -> bool:
    return any(one.source.given(*COLUMN_KEYS, *SECTION_KEYS) for one in all_sources(settings))


def _short_names(sources: Sequence[Source]) -> list[str]:
    """File names without their endings. Those that clash get their split or folder, and then a number."""
    paths = [PurePath(source.source.removeprefix(HUB).removeprefix(REASONING_GYM)) for source in sources]
    names = [s.name or (path.name if _on_hub(s) else path.stem) for s, path in zip(sources, paths, strict=True)]
    counts = Counter(names)
    for index, (source, path) in enumerate(zip(sources, paths, strict=True)):
        if counts[names[index]] > 1:
            parts = (path.name, source.subset, source.split) if _on_hub(source) else (path.parent.name, path.stem)
            names[index] = "-".join(filter(None, parts))
    return [f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _on_hub(source: Source) -> bool:
    return source.source.startswith(HUB)
