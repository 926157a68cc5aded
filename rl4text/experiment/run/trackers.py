"""Sends a run's metrics to its trackers. A resumed run goes on as the same run in each."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Self

from rl4text.errors import RunError, UsageError, printable
from rl4text.experiment.config.schema import TrackerSettings
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.run.tracker_clients import CLIENTS, Tracker
from rl4text.parallel import ranks
from rl4text.support.environ import expand

_STATE = "trackers.json"


class Trackers:
    """A run's trackers, on its first rank. A tracker that fails is dropped, and catches up on resume."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._open: dict[str, Tracker] = {}
        self._state: dict[str, dict[str, Any]] = {}
        """Each tracker's `id`, and the last step that it was `sent`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._catch_up(until=self.folder.last_saved or 0)
        for name, tracker in list(self._open.items()):
            with self._dropping_on_error(name):
                tracker.close(error)

    @ranks.first_only
    def start(self, entries: list[TrackerSettings], config: Mapping[str, Any], resumed_at: int | None) -> None:
        file, last = self.folder.path / _STATE, -1 if resumed_at is None else resumed_at
        try:
            saved = json.loads(file.read_bytes()) if file.exists() else {}
            self._state = {name: {"id": each["id"], "sent": min(each["sent"], last)} for name, each in saved.items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"{file} is damaged. Delete it, and each tracker begins a new run.") from None
        for entry in entries:
            state = self._state.get(entry.id, {"id": None, "sent": -1})
            try:
                tracker = CLIENTS[entry.id](state["id"], self.folder.path, config, **expand(entry.args))
            except Exception as error:
                anew = f" To begin a new run there, delete {file}." if state["id"] else ""
                raise UsageError(f"run.trackers: {entry.id} cannot start: {str(error).rstrip('.')}.{anew}") from None
            self._open[entry.id], self._state[entry.id] = tracker, state | {"id": tracker.id}
            self._save()
        self._catch_up(until=last)

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name in list(self._open):
            self._send(name, metrics)
            self._save()

    def _catch_up(self, until: int) -> None:
        for line in self.folder.history() if self._open else ():
            for name in [name for name in self._open if self._state[name]["sent"] < line["step"] <= until]:
                self._send(name, line)
        with contextlib.suppress(RunError):  # A full disk has been reported already.
            self._save()

    def _send(self, name: str, metrics: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        with self._dropping_on_error(name):
            self._open[name].log(metrics["step"], numbers)
            self._state[name]["sent"] = metrics["step"]

    def _save(self) -> None:
        if self._state:
            self.folder.write(_STATE, lambda file: file.write_text(json.dumps(self._state)))

    @contextlib.contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            del self._open[name]
            message = "The tracker %s failed, and gets no more metrics until --resume sends it the rest: %s"
            logging.getLogger("rl4text").warning(message, name, printable(str(error)))
