"""The keys of a base config that one of a sweep's algorithms does not take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.registry import BUILT_IN, DEFAULT_ID, class_of
from rl4text.experiment.config.source import ConfigSource
from rl4text.support.settings import SettingError


def unused_keys(config: str, combinations: Sequence[Sequence[str]]) -> list[list[str]]:
    """Lists the keys to leave out of each combination. A key that no algorithm has is kept, to be refused."""
    found = [_class_and_unused_keys(config, overrides) for overrides in combinations]
    classes = {*BUILT_IN.values(), *(cls for cls, _ in found)}
    known = {f"algorithm.{key}" for cls in classes for key in cls.key_names()}
    return [[key for key in keys if key in known or not key.startswith("algorithm.")] for _, keys in found]


def without(tree: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Copies `tree` without the given sections and dotted keys."""
    return {
        name: {key: item for key, item in section.items() if f"{name}.{key}" not in keys}
        if isinstance(section, dict)
        else section
        for name, section in tree.items()
        if name not in keys
    }


def _class_and_unused_keys(config: str, overrides: Sequence[str]) -> tuple[type[Algorithm], list[str]]:
    keys: list[str] = []

    def adapt(tree: dict[str, Any]) -> dict[str, Any]:
        keys.extend(_not_taken(tree))
        return without(tree, keys)

    parsed = ConfigSource(config, overrides, adapt=adapt).for_checks().config
    algorithm, curriculum = parsed.algorithm, parsed.data.curriculum
    has_groups = algorithm.is_sampled and algorithm.rows_per_prompt > 1
    if curriculum is not None and str(curriculum.id).lower() == "difficulty" and not has_groups:
        keys.append("data.curriculum")
    return type(algorithm), keys


def _not_taken(tree: Mapping[str, Any]) -> Iterator[str]:
    section, model = tree.get("algorithm") or {}, tree.get("model")
    given = section if isinstance(section, Mapping) else {"id": section}
    try:
        cls = class_of(given.get("id", DEFAULT_ID))
    except SettingError:  # The config's own check says what is wrong, and where.
        return
    yield from (f"algorithm.{key}" for key in given if key not in cls.key_names())
    if isinstance(model, Mapping) and model.get("critic") and not (cls.has_critic and cls.writes_text):
        yield "model.critic"
    if not cls.writes_text:
        yield from (name for name in ("rewards", "metrics") if tree.get(name))
