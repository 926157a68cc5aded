"""What the sections of an RL4LMs config share."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import model_validator

from rl4text.errors import suggestion
from rl4text.support.settings import Section, SettingError

Tree = dict[str, Any]
T = TypeVar("T")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Theirs(Section):
    """A section in RL4LMs' format. An unknown key is refused, as in our own."""

    harmless: ClassVar[Collection[str]] = ()
    """Keys that do not bear on what is learned or measured here."""
    passed_on: ClassVar[str | None] = None
    """The section's name, if RL4LMs hands it to another library whole. Keys that we lack then only get a warning."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            return given
        kept = {key: value for key, value in given.items() if key not in cls.harmless}
        if cls.passed_on:
            for key in [key for key in kept if key not in cls.model_fields]:
                if kept.pop(key) is not None:
                    warn(f"{cls.passed_on}: {key} is left out, as rl4text has no such setting.")
        return kept


class Choice(Theirs):
    """An entry of one of RL4LMs' registries."""

    id: str
    args: Tree | None = None

    def pick(self, known: Mapping[str, T], refused: Mapping[str, str], *where: str | int) -> T:
        """The id's entry in `known`. `refused` says what to do instead of each id that we lack."""
        if self.id in refused:
            raise SettingError([*where, "id"], f"{{key}} is {self.id}, which rl4text lacks. {refused[self.id]}")
        if self.id not in known:
            raise SettingError([*where, "id"], f"{{key}} is {self.id}, which is unknown. {suggestion(self.id, known)}")
        return known[self.id]
