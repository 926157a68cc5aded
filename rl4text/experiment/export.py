"""`rl4text export`: one of a run's checkpoints as a model with its card, in a folder and on the Hugging Face hub."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi

from rl4text.errors import RunError, UsageError
from rl4text.experiment.card import write_card
from rl4text.experiment.display import hide_loading_bars, say
from rl4text.experiment.saved_run import SavedRun
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.support import storage
from rl4text.support.environ import expand


def export(path: Path, target: Path, which: str, repo: str | None) -> Iterator[str]:
    """Yields the folder, and then any address on the hub."""
    run, place = SavedRun(path), target.resolve()
    step = run.step(which)
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise UsageError(f"{target} is taken. Export to a folder that is new or empty.")
    if repo is not None:  # First, as a missing login should not show only after a long export.
        with _explained(f"Cannot create {repo} on the hub", "Check its name, and log in by `hf auth login`."):
            created = HfApi().create_repo(repo, private=True, exist_ok=True)
    _announce(run, step, which)
    hide_loading_bars()
    with storage.replacing(place) as scratch:
        _write_model(run, step, scratch)
        write_card(run, step, (repo or place.name).rpartition("/")[2], scratch)
    yield str(target)
    if repo is not None:
        again = shlex.join(["hf", "upload", created.repo_id, str(target)])
        with _explained(f"Cannot upload to {created.repo_id}", f"The folder is whole. To try again: {again}"):
            HfApi().upload_folder(repo_id=created.repo_id, folder_path=place, commit_message=f"Upload step {step}")
        yield str(created)


def _announce(run: SavedRun, step: int, which: str) -> None:
    folder = run.folder
    if which != "best":
        say(f"Exporting step {step}.")
    elif step not in folder.evaluated:
        say(f"Exporting step {step}, the last, as the run has no evaluations to choose the best by.")
    else:
        say(f"Exporting step {step}, the best by {folder.criterion}: {folder.evaluated[step]:.4g}.")
    if {0, step} <= folder.evaluated.keys() and folder.merit(step) <= folder.merit(0):
        say(f"It is no better than the model before training, whose {folder.criterion} was {folder.evaluated[0]:.4g}.")


def _write_model(run: SavedRun, step: int, folder: Path) -> None:
    checkpoint, given = run.folder.checkpoint(step), run.keys("model", "args", "precision")
    if run.writes_text:
        from rl4text.models.model import policy_alone

        settings = ModelSettings.parse({"name": str(checkpoint), "device": "cpu", **given}, "model")
        policy_alone(settings, Sampling()).save_pretrained(folder)
    else:  # Its scalar head is part of it.
        from rl4text.sb3.trainer import Trainer

        # A checkpoint alone cannot turn on `args` such as `trust_remote_code`.
        model = expand(run.config["model"]) | {"device": "cpu", "shard": False} if given.get("args") else None
        trainer = Trainer.load(checkpoint, device="cpu", policy_kwargs={"model": model})
        trainer.algorithm.save_model(trainer.loop.policy, folder)


@contextlib.contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    """The hub's client raises its own errors, httpx's, and those of its uploader."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{problem}: {error}\n{advice}") from None
