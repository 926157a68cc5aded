"""The rewards of a config, and the setup of each data source that has an environment or rewards of its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rl4text.data.sources.named import NamedSource
from rl4text.experiment.config.schema import Config
from rl4text.rewards.mixture import Mixture, RewardSettings
from rl4text.support.settings import SettingError, at_key
from rl4text.training.setup import Setup

REFERENCE_PERPLEXITY = "reference_perplexity"
"""The one metric that needs the policy, and so is no reward."""


def mixture_of(entries: Sequence[RewardSettings], *key: str | int) -> Mixture:
    """Loads the `rewards` or `metrics` that stand at `key`."""
    parts = []
    for index, entry in enumerate(entries):
        if key != ("metrics",) or entry.id != REFERENCE_PERPLEXITY:
            with at_key(*key, index):
                parts.append({"id": entry.load(), "name": entry.name, "weight": entry.weight, "when": entry.when})
    return Mixture(parts)


class SourceSetup(Setup[Config]):
    """Its config is the run's, with the source's keys in their places."""

    def __init__(self, config: Config, named: NamedSource) -> None:
        self._named, source = named, named.source
        own: dict[str, Any] = {
            "data": config.data.model_copy(update={"system": named.settings.system}),
            "env": config.env.of_source(source.env),
            "rewards": source.rewards or config.rewards,
        }
        with self.naming_its_keys():
            self.rewards = mixture_of(own["rewards"], "rewards")
            super().__init__(config.model_copy(update=own), self.rewards if own["rewards"] else None)

    def follow(self, run: Setup[Config]) -> None:
        """Takes over all that the run has worked out so far for every source."""
        self.model_config, self.tokenizer, self.presets = run.model_config, run.tokenizer, run.presets
        self.config = run.config.model_copy(
            update={key: getattr(self.config, key) for key in ("data", "env", "rewards")}
        )
        self.complete("env", **run.config.env.model_dump(include={"max_prompt_length", "max_episode_length"}))
        self.complete("data", chat=run.config.data.chat)

    @contextlib.contextmanager
    def naming_its_keys(self) -> Iterator[None]:
        """Makes a mistake in one of the source's own sections stand at the source."""
        try:
            yield
        except SettingError as error:
            if error.key[0] in self._named.source.given("env", "rewards"):
                raise SettingError([*self._named.key, *error.key], error.problem) from None
            raise
