"""What an environment has been asked, so that a new one can be brought to the same point."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl4text.envs.turns import TurnResult
from rl4text.workers.jobs import Failure


class Reset(NamedTuple):
    observation: Any
    info: dict[str, Any]
    again: Any
    """The item that makes `Host.reset` do the same once more."""


@dataclass
class History:
    """Each call is a method of `Host`, and its item."""

    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    episode: list[tuple[str, Any]] = field(default_factory=list)

    def remember(self, method: str, item: Any, result: Any) -> None:
        match method, result:
            case "start" | "play", Failure():
                self.episode = []
            case _, Failure():
                pass
            case "rules", _:
                self.settings[method] = method, item
            case "assign", _:
                self.settings[f"attribute {item[1]}"] = method, item
            case "start", _:
                self.episode = [(method, item)]
            case ("reset", Reset() as reset) | ("step", (*_, Reset() as reset)):
                self.episode = [("reset", reset.again)]
            case "step", _:
                self.episode.append((method, item))
            case "play", TurnResult(info=None, answers=answers):
                self.episode += [("recall", (item[0], answers)), (method, item)]
            case "play", _:
                self.episode = []


def env_of(item: Any) -> int:
    return item if isinstance(item, int) else item[0]
