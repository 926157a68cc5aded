"""TextArena's single-player games as Gymnasium environments."""

import copy
import importlib.util
import re
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium

from rl4text.errors import UsageError, suggestion
from rl4text.support.imports import require
from rl4text.support.seeds import seeded
from rl4text.support.settings import listed

TEXTARENA = "textarena:"

_tried: set[str] = set()


class TextArenaGame(gymnasium.Env[str, str]):
    """An observation is what the game has said since the last move. The last step pays the game's outcome."""

    def __init__(self, id: str, /, **args: Any) -> None:
        require("textarena", "textarena")
        self._id, self._args = id, args
        if (key := f"{id} {args}") not in _tried:
            self._try_out()
            _tried.add(key)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Each episode gets a new game, as some keep state across their own `reset`."""
        import textarena

        super().reset(seed=seed)
        args = copy.deepcopy(_spec(self._id).kwargs | self._args)
        with mock.patch("nltk.download", _installed):
            self._game = self._bare = textarena.make(self._id, **args)
        while isinstance(self._bare, textarena.Wrapper):
            self._bare = self._bare.env
        self._game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_over, _ = self._game.step(action)
        if not is_over:
            return self._news(), 0.0, False, False, {}
        news, (rewards, infos) = self._news(), self._game.close()
        return news, float(rewards[0]), True, False, infos[0]

    def _news(self) -> str:
        """Past the observation wrappers, which repeat the whole history that the model already has."""
        from textarena import ObservationType

        _, messages = self._bare.get_observation()
        # Some games give a move's kind in the place of its sender.
        news = (text for sender, text, kind in messages if ObservationType.PLAYER_ACTION not in (sender, kind))
        return "\n".join(text.strip("\n") for text in news)

    def _try_out(self) -> None:
        name = TEXTARENA + self._id
        if _is_for_several(_spec(self._id).entry_point):
            raise UsageError(f"{name} is a multi-player game, and rl4text supports only single-player games.")
        try:
            with seeded(0):
                self.reset(seed=0)
        except UsageError as error:
            raise UsageError(f"{name} {error}") from None
        except Exception as error:
            raise UsageError(f"{name} cannot be started: {type(error).__name__}: {error}") from error


def _spec(id: str) -> Any:
    from textarena.envs.registration import ENV_REGISTRY

    if id not in ENV_REGISTRY:
        games = [name for name in ENV_REGISTRY if name.endswith("-v0")]
        raise UsageError(f"TextArena has no game {id!r}. {suggestion(id, games)}")
    return ENV_REGISTRY[id]


def _is_for_several(entry_point: Any) -> bool:
    """By its source. The registry does not say, and to start such a game may first ask for a download or a key."""
    found = isinstance(entry_point, str) and importlib.util.find_spec(entry_point.partition(":")[0])
    source = Path(found.origin).read_text(encoding="utf-8") if found and found.origin else ""
    return "SinglePlayerState" not in source and re.search("(Two|Multi)PlayerState", source) is not None


def _installed(names: str | list[str], *_: Any, **__: Any) -> bool:
    """In place of `nltk.download`, with which a word game would go online in each worker, or for each episode."""
    if missing := " ".join(name for name in listed(names) if not _has_data(name)):
        raise UsageError(f"needs a download, NLTK's {missing}. Run: python -m nltk.downloader {missing}")
    return True


def _has_data(name: str) -> bool:
    import nltk

    return any(any(Path(folder).glob(f"*/{name}{ending}")) for folder in nltk.data.path for ending in ("", ".zip"))
