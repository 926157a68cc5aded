"""What an environment has been asked, so that a new worker can rebuild it without repeating a tool call or a reply."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl4text.envs.turns import TurnResult
from rl4text.workers.jobs import Failure, Place


class Style(NamedTuple):
    """How an environment's turns are to be played, which only the worker that has built it can say."""

    on: Place = "main"
    is_repeatable: bool = False
    """Whether a turn or a step may be played again, as it runs no tool, reply or `step` of the user's."""
    tool_seconds: float = 0
    """The most time that one turn's tool calls can take."""


class Started(NamedTuple):
    prompt: list[int]
    style: Style


class Reset(NamedTuple):
    observation: Any
    info: dict[str, Any]
    style: Style
    again: Any
    """The item that makes `Host.reset` do the same once more."""


@dataclass
class History:
    """Each call is a method of `Host`, and its item."""

    style: Style = field(default_factory=Style)
    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    episode: list[tuple[str, Any]] | None = field(default_factory=list)
    """None while an episode is under way that would be lost with its worker."""

    def remember(self, method: str, item: Any, result: Any) -> None:
        match method, result:
            case "start" | "play" | "play_async", Failure() | TurnResult(info=dict()):
                self.episode = []
            case _, Failure():
                pass
            case "rules", _:
                self.settings[method] = method, item
            case "assign" | "call", _:
                self.style = self.style._replace(on="main")  # The environment may have got a reward for each token.
                if method == "assign":
                    self.settings[f"attribute {item[1]}"] = method, item
            case "start", Started():
                self.style, self.episode = result.style, [(method, item)]
            case ("reset", Reset() as reset) | ("step", (*_, Reset() as reset)):
                self.style, self.episode = reset.style, [("reset", reset.again)]
            case "step", _ if self.style.is_repeatable and self.episode is not None:
                self.episode.append((method, item))
            case "step" | "play" | "play_async", _:
                self.episode = None


def env_of(item: Any) -> int:
    return item if isinstance(item, int) else item[0]
