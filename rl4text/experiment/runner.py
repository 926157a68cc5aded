"""An experiment from start to end."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl4text.algorithms import ranks
from rl4text.experiment.folder import RunFolder, differences
from rl4text.experiment.plan import Plan
from rl4text.experiment.source import ConfigSource
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.settings import SettingError

if TYPE_CHECKING:
    from rl4text.algorithms.trainer import Trainer


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, resume: bool = False, **sections: Any
) -> "Trainer":
    """Runs an experiment from a YAML file, a dict or keyword sections, which override the keys of the other two.

    A reward may be a function or a `Reward`, the model a loaded one, and data a `datasets.Dataset` or a list of texts,
    rows or `Sample`s. `resume` goes on from the last checkpoint in `run.output`, or starts if there is none. Under
    torchrun every rank makes this call, and they share one run.
    """
    return run(ConfigSource(config, sections=sections), resume=resume)[0]


def run(source: ConfigSource, *, resume: bool) -> tuple["Trainer", RunFolder]:
    keep_tensorflow_out()
    with ranks.joined(), source.locating_errors():
        ranks.refuse_ray(source.config.env.backend)
        plan = Plan(source.config)
        plan.require_training_data()
        with RunFolder.claim(source.config.run.output, source.name, resume=resume) as folder:
            resolved = source.resolved()
            resolved["run"]["output"] = "."  # Relative to the file, so that the folder may be copied or moved.
            _check_ranks_agree(resolved, plan)
            folder.check_config(resolved)

            from rl4text.experiment.session import Session, workers  # SB3 loads only once the checks have passed.

            with workers(plan) as env:
                session = Session(plan, env, folder)
                folder.write_config(resolved)
                session.train()
    return session.trainer, folder


def _check_ranks_agree(config: Mapping[str, Any], plan: Plan) -> None:
    """A script runs once for each rank, and may well give each something else, as by an unseeded shuffle."""
    samples = {"train": plan.fingerprint, "eval": [len(samples) for samples in plan.eval.values()]}
    first_config, first_samples = ranks.from_first(lambda: (config, samples))
    for key, _, _ in differences(first_samples, samples, ("data",)):
        raise SettingError(key[:2], "{key} gives other samples than on rank 0, or in another order.")
    for key, first, here in differences(first_config, config):
        if key[:2] not in (("model", "device"), ("run", "callbacks")):
            raise SettingError(key, f"{{key}} is {here!r}, but {first!r} on rank 0. All ranks need one config.")
