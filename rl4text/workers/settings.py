"""Where the workers run, and how work reaches them."""

from typing import Any, Literal, Self

from pydantic import model_validator

from rl4text.errors import UsageError
from rl4text.support.imports import require
from rl4text.support.settings import Count, NonNegative, Positive, Section, SettingError


class WorkerSettings(Section):
    """Keys of a config's `env`, and keyword arguments of `RewardPool` and `TextVecEnv`."""

    backend: Literal["process", "ray"] = "process"
    address: str | None = None
    cpus_per_worker: Positive | None = None
    """None is 1."""
    gpus_per_worker: NonNegative | None = None
    runtime_env: dict[str, Any] | None = None
    dispatch_size: Count | None = None

    @model_validator(mode="after")
    def _fit_the_backend(self) -> Self:
        if self.backend == "ray":
            try:
                require("ray", "ray")
            except UsageError as error:
                raise SettingError(["backend"], str(error)) from None
        for key in "address", "cpus_per_worker", "gpus_per_worker", "runtime_env":
            if self.backend != "ray" and getattr(self, key) is not None:
                raise SettingError([key], "{key} applies only to Ray. Set backend to ray, or leave it out.")
        for key in "cpus_per_worker", "gpus_per_worker":
            if (amount := getattr(self, key) or 0) > 1 and amount % 1:
                raise SettingError([key], f"{{key}} should be a whole number or a fraction below 1, not {amount:g}.")
        return self

    def check_count(self, n_workers: int | None) -> None:
        if n_workers is not None and n_workers < 0:
            raise SettingError(["n_workers"], f"{{key}} must be 0 or more, not {n_workers}.")
        if n_workers == 0 and self.backend == "ray":
            raise SettingError(["n_workers"], "{key} must be at least 1 with backend ray: 0 means no workers.")
