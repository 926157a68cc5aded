"""What the environments of other frameworks have in common."""

from dataclasses import replace
from typing import Any

import numpy as np

from rl4text.envs.text_gen import TextGenEnv
from rl4text.errors import UsageError
from rl4text.types import Prompt, Sample


class Adapter(TextGenEnv):
    """An episode's prompt is its sample's, if there is data, followed by the environment's first observation."""

    _prompts_may_differ = True

    def __init__(self, *, system: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._system = system

    def make_sample(self, rng: np.random.Generator) -> Sample:
        if self.samples:
            return super().make_sample(rng)
        roles: Prompt = [{"role": "system", "content": self._system}, {"role": "user", "content": ""}]
        return Sample("" if self._system is None else roles)

    def _add_to_prompt(self, observation: str | list[dict[str, Any]], separator: str = "") -> None:
        """Appends a text, or a list of text and image parts, to the prompt's last message."""
        prompt: Prompt = self.sample.prompt
        if not (observation or self.sample.prompt_text.strip() or self.sample.images):
            raise UsageError("The environment's reset gave no text to show the model. Give data.train or data.system.")
        if isinstance(prompt, str) and isinstance(observation, str):
            self.sample = replace(self.sample, prompt=separator.join(filter(None, [prompt, observation])))
            return
        *before, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        content: Any = last.get("content") or ""
        if isinstance(content, str) and isinstance(observation, str):
            content = separator.join(filter(None, [content, observation]))
        else:
            content = [*_parts(content), *_parts(observation)]
        images = [part["image"] for part in _parts(observation) if part.get("type") == "image"]
        if images:
            content = [{"type": "image"} if part.get("type") == "image" else part for part in content]
        chat = [*before, {**last, "content": content}]
        self.sample = replace(self.sample, prompt=chat, images=[*self.sample.images, *images])


def _parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else list(content)
