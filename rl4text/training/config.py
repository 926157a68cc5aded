"""The sections of a config that describe a `Learner`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.ppo import PPOAlgorithm
from rl4text.algorithms.registry import load_algorithm
from rl4text.data.settings import DataSettings
from rl4text.envs.settings import EnvSettings
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.models.tokenizer import load_config
from rl4text.models.weights.folders import adapter_keys, resolve
from rl4text.sampling.vllm.limits import check_sampling
from rl4text.support.settings import Section, SettingError


class LearnerConfig(Section):
    model: Annotated[ModelSettings, AfterValidator(lambda model: resolve(model))]
    data: DataSettings = DataSettings()
    env: EnvSettings = EnvSettings()
    sampling: Sampling = Sampling()
    algorithm: Annotated[Algorithm, BeforeValidator(load_algorithm)] = PPOAlgorithm()

    @model_validator(mode="before")
    @classmethod
    def _without_empty_sections(cls, tree: Any) -> Any:
        """A heading with nothing under it is null to YAML."""
        if not isinstance(tree, Mapping):
            return tree
        return {key: value for key, value in tree.items() if value is not None or key not in cls.model_fields}

    @model_validator(mode="after")
    def _fits_the_algorithm(self) -> Self:
        algorithm = self.algorithm
        if self.model.critic is not None and not algorithm.has_critic:
            problem = f"does not apply to {algorithm.display_name}, which has no critic."
            raise SettingError(["model", "critic"], f"{{key}} {problem}")
        if algorithm.is_sampled and algorithm.rows_per_prompt > 1 and self.sampling.temperature == 0:
            raise SettingError(["sampling", "temperature"], "{key} 0 makes a group's completions all the same.")
        algorithm.check_engine(self.sampling.engine)
        if self.sampling.engine == "vllm":
            check_sampling(self.sampling)
        return self


def default_learning_rate(algorithm: Algorithm, model: ModelSettings) -> float | None:
    """Returns None if the algorithm was given one."""
    if "learning_rate" in algorithm.model_fields_set:
        return None
    has_adapter = adapter_keys(model) is not None or hasattr(model.name, "peft_config")
    return algorithm.default_learning_rate(load_config(model), has_adapter=has_adapter)
