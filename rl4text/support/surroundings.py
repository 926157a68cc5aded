"""State of the whole process that episodes and calls must not share."""

import os
import tempfile
from collections.abc import Callable
from typing import TypeVar

from rl4text.support.seeds import GeneratorStates, reseed

T = TypeVar("T")


class Surroundings:
    """The working directory and the global random generators, as one episode or one call last left them."""

    def __init__(self, seed: int | None = None) -> None:
        self.folder: str | None = None
        """The working directory, if it is not the process's own."""
        self.home: str | None = None
        """What `go_home` sets `folder` to."""
        self._outer_folder: str | None = None
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Starts the generators from `seed` at the next `run`. With None, the process's own are used."""
        self._seed = seed
        self._generators: GeneratorStates | None = None

    def run(self, function: Callable[[], T]) -> T:
        """Calls `function` in these surroundings, and then restores the process's own."""
        if self._outer_folder is not None:
            return function()
        outer = self._outer_folder = _working_directory()
        others = None if self._seed is None else GeneratorStates()
        try:
            if self.folder is not None:
                _change_to(self.folder)
            if self._generators is None:
                reseed(self._seed)
            else:
                self._generators.restore()
            return function()
        finally:
            folder, self._outer_folder = _working_directory(), None
            self.folder = None if folder == outer else folder
            if folder != outer:
                _change_to(outer)
            if others is not None:
                self._generators = GeneratorStates()
                others.restore()

    def go_home(self) -> None:
        """Inside `run`, leaves the folder that an episode has changed to."""
        if (home := self.home or self._outer_folder) is not None:
            _change_to(home)


def _working_directory() -> str:
    """Returns an empty string if the folder has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109 (It is called for every step, and a Path is slow to make.)
    except FileNotFoundError:
        return ""


def _change_to(folder: str) -> None:
    try:
        os.chdir(folder)
    except FileNotFoundError:  # Code that has deleted its folder must not go on in somebody else's.
        with tempfile.TemporaryDirectory() as deleted:
            os.chdir(deleted)
