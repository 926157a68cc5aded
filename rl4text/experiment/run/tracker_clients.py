"""Weights & Biases and MLflow, behind one interface."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol


class Tracker(Protocol):
    id: str
    """A resumed run finds its tracker run by this id."""

    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def close(self, error: BaseException | None) -> None: ...


class WeightsAndBiases:
    """Logs to Weights & Biases. `args` are passed to `wandb.init`."""

    def __init__(self, id: str | None, folder: Path, config: Mapping[str, Any], /, **args: Any) -> None:
        import wandb

        name, group = _names(folder)
        usual = {"name": name, "run_group": group, "dir": str(folder)}
        keys: dict[str, Any] = {"config": dict(config), "resume": "allow", "reinit": "create_new"}
        # By default W&B uploads the command line, the console's output and git's state, which may hold secrets.
        keys["settings"] = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}
        keys |= {key.removeprefix("run_"): os.environ.get(f"WANDB_{key.upper()}", usual[key]) for key in usual} | args
        keys |= {"id": id} if id else {}
        self.run = wandb.init(**keys)
        self.id = self.run.id
        # W&B's own step only rises, so W&B would drop the steps that are repeated after a kill.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self.run.log({**numbers, "step": step})

    def close(self, error: BaseException | None) -> None:
        self.run.finish(exit_code=int(error is not None))


class MLflow:
    def __init__(
        self,
        id: str | None,
        folder: Path,
        config: Mapping[str, Any],
        /,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self.client = MlflowClient(tracking_uri)
        if id is None:
            where = self._experiment_id(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rl4text")
            run = self.client.create_run(where, tags=dict(tags or {}), run_name=name or _names(folder)[0])
        else:
            run = self.client.get_run(id)
            self.client.update_run(id, status="RUNNING")
        self.id, known = run.info.run_id, run.data.params
        keys = {_for_mlflow(key): str(value)[:500] for key, value in _flat(config)}
        # MLflow's parameters are immutable, so a value that changed on resume is logged as a tag.
        changed = [key for key in keys.keys() & known.keys() if keys[key] != known[key]]
        params = [Param(key, keys[key]) for key in keys.keys() - known.keys()]
        self.client.log_batch(self.id, params=params, tags=[RunTag(f"now.{key}", keys[key]) for key in changed])

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self.client.log_batch(self.id, [Metric(_for_mlflow(key), value, now, step) for key, value in numbers.items()])

    def close(self, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        self.client.set_terminated(self.id, status)

    def _experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        try:
            return self.client.create_experiment(name)
        except MlflowException:  # Checking first would race with a sweep's other runs.
            if (found := self.client.get_experiment_by_name(name)) is None:
                raise
            return found.experiment_id


CLIENTS: dict[str, Callable[..., Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


def _names(folder: Path) -> tuple[str, str | None]:
    """Returns the run's name and, in a sweep, the name of its group of seeds."""
    folder = folder.resolve()
    if re.fullmatch(r"seed-\d+", folder.name):
        return f"{folder.parent.name}/{folder.name}", folder.parent.name
    return folder.name, None


def _flat(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def _for_mlflow(name: str) -> str:
    """Makes a name valid for MLflow, which allows few characters and needs a normalised path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:240].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
