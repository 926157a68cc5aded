"""A config's `env` section."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from rl4text.support.settings import Count, Positive, Section, SettingError, Whole, listed
from rl4text.workers.settings import WorkerSettings

OPENENV = "openenv:"
"""In `env.id`, what stands before the URL of an OpenEnv server."""
MOST_EPISODES = 1_000_000
"""In one iteration, or in one evaluation."""
SAMPLED_TOKENS = 512
"""The default of `max_episode_length`, where the model's context has room for it."""
UNSEEN_TOKENS = 4096
"""The room that is added for text whose length cannot be known before the run."""


class Program(Section):
    """An agent that runs as a process of its own for each episode."""

    command: Annotated[list[Annotated[str, Field(coerce_numbers_to_str=True)]], Field(min_length=1)]
    fields: Annotated[list[str], BeforeValidator(listed)] = []
    """What it gets of a sample beside the prompt, the id and `meta`: `ground_truth`, or any column."""


def _as_agent(value: Any) -> Any:
    return Program.parse(value) if isinstance(value, Mapping) else value


class SourceEnv(Section):
    """The keys of `env` that a data source may have of its own. They are checked once they are in `EnvSettings`."""

    id: Any = None
    args: Any = None
    tools: Any = None
    agent: Any = None
    max_turns: Any = None
    max_turn_length: Any = None
    max_tool_output: Any = None
    tool_timeout: Any = None
    tool_concurrency: Any = None
    timeout: Any = None
    n_workers: Any = None


class EnvSettings(WorkerSettings):
    id: Any = None
    """A subclass of `TextGenEnv`, `file.py:Class`, any game that `GameEnv` takes, a class for TRL, or `openenv:URL`."""
    args: dict[str, Any] = {}
    n_envs: Annotated[Count, Field(le=MOST_EPISODES)] = 16
    n_workers: Whole | None = None
    max_prompt_length: Count | None = None
    """None cuts no prompt."""
    max_episode_length: Count | None = None
    """None cuts no stored answer, and samples up to `SAMPLED_TOKENS`."""
    tools: Annotated[list[Any], BeforeValidator(listed)] = []
    """Each is a function, `file.py:function`, the name of a method of `id`, an MCP server, or a schema and function."""
    agent: Annotated[Any, BeforeValidator(_as_agent)] = None
    """A function, `file.py:function` or a `Program`, which plays each episode by calling the endpoint."""
    endpoint_host: str = "127.0.0.1"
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

    @model_validator(mode="after")
    def _one_kind_of_episode(self) -> "EnvSettings":
        for key in ("id", "args", "tools") if self.agent is not None else ():
            if getattr(self, key):
                raise SettingError([key], "{key} does not go with env.agent, which has its own loop and tools.")
        return self

    @property
    def limits(self) -> tuple[int, int]:
        """The two length limits, once they have been worked out."""
        assert self.max_prompt_length is not None and self.max_episode_length is not None
        return self.max_prompt_length, self.max_episode_length

    def of_source(self, own: SourceEnv | None, *where: str | int) -> "EnvSettings":
        """Returns these with a source's own keys, which stand at `where`, and without what those take the place of."""
        given = {key: value for key, value in own or () if value is not None}
        rivals = {"agent": ("id", "args", "tools"), "id": ("args", "agent"), "tools": ("agent",)}
        kept = self.model_fields_set.difference(*(rivals.get(key, ()) for key in given))
        return self.parse({key: getattr(self, key) for key in kept} | given, *where)

    def with_limits(self, max_prompt_length: int, max_episode_length: int) -> "EnvSettings":
        return self.model_copy(
            update={"max_prompt_length": max_prompt_length, "max_episode_length": max_episode_length}
        )
