"""A run's TensorBoard log."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from rl4text.parallel import ranks
from rl4text.support import storage
from rl4text.support.imports import require

if TYPE_CHECKING:
    from stable_baselines3.common.logger import Logger


def is_logged(wanted: bool | None) -> bool:
    """Whether this rank logs to TensorBoard. By default the first rank does, if TensorBoard is installed."""
    if wanted:
        require("tensorboard", "tensorboard")
    return wanted is not False and ranks.is_first() and importlib.util.find_spec("tensorboard") is not None


def open_log(folder: Path | None, resumed_at: int | None) -> "Logger":
    """Opens an SB3 logger, which writes nothing without a folder. `resumed_at` is in SB3's timesteps."""
    from stable_baselines3.common.logger import Logger, configure

    if folder is None:
        return Logger(None, [])
    for file in folder.glob("events.out.tfevents.*"):
        _cut_back(file, -1 if resumed_at is None else resumed_at)
    return configure(str(folder), ["tensorboard"])


def _cut_back(file: Path, last: int) -> None:
    """Drops the steps after `last`, which will be repeated. Not every log reader honours `purge_step`."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = list(LegacyEventFileLoader(str(file)).Load())
    kept = [event for event in events if event.step <= last or not event.HasField("summary")]
    if len(kept) < len(events):
        with storage.replacing(file) as scratch, scratch.open("wb") as output:
            for event in kept:
                RecordWriter(output).write(event.SerializeToString())
