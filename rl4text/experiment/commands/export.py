"""`rl4text export`: one of a run's checkpoints as a model with its card, in a folder and on the Hugging Face hub."""

import contextlib
import functools
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import HfApi

from rl4text.errors import RunError, UsageError
from rl4text.experiment.commands.card import write_card
from rl4text.experiment.config.shareable import shareable
from rl4text.experiment.evaluation.against_start import against_start
from rl4text.experiment.evaluation.standard_error import Figure
from rl4text.experiment.folder.saved_run import SavedRun
from rl4text.experiment.run.display import hide_loading_bars, say
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.models.weights.folders import ADAPTER_CONFIG, record_of
from rl4text.support import storage
from rl4text.support.environ import expand
from rl4text.support.garbage import without_collection

if TYPE_CHECKING:
    from rl4text.models.model import Policy


def export(path: Path, target: Path, which: str, repo: str | None, dtype: str) -> Iterator[str]:
    """Exports a checkpoint, and yields the folder's path and then, if uploaded, its address on the hub."""
    run, place = SavedRun(path), target.resolve()
    step = run.step(which)
    if place.exists() and (not place.is_dir() or not storage.is_empty(place)):
        raise UsageError(f"{target} is taken. Export to a folder that is new or empty.")
    if repo is not None:  # This comes first, so that a missing login shows before a long export.
        with _explained(f"Cannot create {repo} on the hub", "Check its name, and log in by `hf auth login`."):
            created = HfApi().create_repo(repo, private=True, exist_ok=True)
    _announce(run, step, which)
    hide_loading_bars()
    with _explained(f"Cannot write {target}", "The run is as it was."), storage.replacing(place) as scratch:
        write_model(run, step, scratch, dtype, with_adapter=True)
        write_card(run, step, (repo or place.name).rpartition("/")[2], scratch)
    yield str(target)
    if repo is not None:
        again = shlex.join(["hf", "upload", created.repo_id, str(target)])
        with _explained(f"Cannot upload to {created.repo_id}", f"The folder is whole. To try again: {again}"):
            HfApi().upload_folder(repo_id=created.repo_id, folder_path=place, commit_message=f"Upload step {step}")
        yield str(created)


def _announce(run: SavedRun, step: int, which: str) -> None:
    ranking = run.folder.ranking
    name, lines = ranking.criterion, run.folder.metrics_by_step()
    if which != "best":
        say(f"Exporting step {step}.")
    elif step not in ranking.values:
        say(f"Exporting step {step}, the last, as the run has no evaluations to choose the best by.")
    else:
        since = " since the last change on resume" if ranking.best_of_each_period()[1:] else ""
        say(f"Exporting step {step}, the best by {name}{since}: {Figure.of(lines[step], name)}.")
    if verdicts := against_start(run.folder, lines.get(0, {}), lines.get(step, {})):
        [(shared, verdict)] = verdicts.items()  # It is the loss if neither step has a reward, though others do.
        say(f"It is {verdict}, whose eval/{shared} was {Figure.of(lines[0], f'eval/{shared}')}.")
    elif ranking.fails_to_beat_start(step):  # An old run has no standard errors.
        say(f"It is no better than the model before training, whose {name} was {Figure.of(lines[0], name)}.")


def write_model(run: SavedRun, step: int, folder: Path, dtype: str = "float32", *, with_adapter: bool = False) -> None:
    """Writes a step's model in the format of the run's `model/` and, if asked, its adapter in `adapter/`."""
    with without_collection():
        import torch

        from rl4text.models.model import policy_alone
        from rl4text.models.weights.save import in_dtype

    checkpoint, given = run.folder.checkpoint(step), run.keys("model", "args", "precision")
    if run.writes_text:
        settings = ModelSettings.parse({"name": str(checkpoint), "device": "cpu", **given}, "model")
        policy = policy_alone(settings, Sampling())
        save = policy.save_pretrained
        if with_adapter and policy.lm.has_adapter:
            _write_adapter(run, step, policy, folder / "adapter")
    else:  # A reward model is saved with its scalar head.
        from rl4text.experiment.run.resume import check_old_base
        from rl4text.sb3.trainer import Trainer

        # A checkpoint alone cannot turn on `args` such as `trust_remote_code`.
        model = expand(run.config["model"]) | {"device": "cpu", "shard": False} if given.get("args") else None
        trainer = Trainer.load(checkpoint, device="cpu", policy_kwargs={"model": model})
        policy = trainer.learner.policy
        if policy.lm.has_adapter:
            check_old_base(record_of(checkpoint), policy)
        save = functools.partial(trainer.algorithm.save_model, policy)
    if dtype != "float32":
        policy.lm.net = in_dtype(policy.lm.net, getattr(torch, dtype))
    save(folder)
    run.write_notes(folder, step)


def _write_adapter(run: SavedRun, step: int, policy: "Policy", folder: Path) -> None:
    """Saves the adapter. As in the card, a local base model is named without its parent folders."""
    policy.save_adapter(folder)
    run.write_notes(folder, step)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank card has the base's path too.
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = shareable(run.config)["model"]["name"]
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


@contextlib.contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    """Turns any error into a `RunError`, as the hub's client, tokenizers and safetensors each have their own."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise RunError(f"{problem}: {error}\n{advice}") from None
