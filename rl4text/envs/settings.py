"""A config's `env` section."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from rl4text.support.settings import Count, Positive, Whole, listed
from rl4text.workers.settings import WorkerSettings

MOST_EPISODES = 1_000_000
"""In one iteration, or in one evaluation."""
SAMPLED_TOKENS = 512
"""The default of `max_episode_length`, where the model's context has room for it."""
UNSEEN_TOKENS = 4096
"""The room that is added for text whose length cannot be known before the run."""


class EnvSettings(WorkerSettings):
    id: Any = None
    """A subclass of `TextGenEnv`, `file.py:Class`, or any game that `GameEnv` takes."""
    args: dict[str, Any] = {}
    n_envs: Annotated[Count, Field(le=MOST_EPISODES)] = 16
    n_workers: Whole | None = None
    max_prompt_length: Count | None = None
    """None cuts no prompt."""
    max_episode_length: Count | None = None
    """None cuts no stored answer, and samples up to `SAMPLED_TOKENS`."""
    tools: Annotated[list[Any], BeforeValidator(listed)] = []
    """Each a function, `file.py:function`, or the name of a method of `id`."""
    max_turns: Count | None = None
    max_turn_length: Count | None = None
    stop_at_turn_end: bool = True
    max_tool_output: Count = 256
    tool_timeout: Positive = 10
    tool_concurrency: Count | None = None
    timeout: Positive = 60

    @model_validator(mode="after")
    def _enough_workers(self) -> "EnvSettings":
        self.check_count(self.n_workers)
        return self

    @property
    def limits(self) -> tuple[int, int]:
        """The two length limits, once they have been worked out."""
        assert self.max_prompt_length is not None and self.max_episode_length is not None
        return self.max_prompt_length, self.max_episode_length

    def with_limits(self, max_prompt_length: int, max_episode_length: int) -> "EnvSettings":
        return self.model_copy(
            update={"max_prompt_length": max_prompt_length, "max_episode_length": max_episode_length}
        )
