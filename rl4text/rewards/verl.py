"""The `extra_info` that verl gives a reward function: the data's column, and what verl adds about the episode."""

from typing import Any, Self

from rl4text.types import Completion


def extra_info(completion: Completion) -> Any:
    sample = completion.sample
    given = sample.meta.get("extra_info")
    if not isinstance(given, dict | None):
        return given
    prompt = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
    turns = sum(message["role"] == "assistant" for message in completion._episode_messages)
    added: dict[str, Any] = {
        "num_turns": 2 * max(turns, 1),  # verl counts each of the model's turns, and what that turn answered.
        "raw_prompt": prompt,
        "rollout_reward_scores": {},
        "tool_rewards": [],
        "turn_scores": [],
    }
    return added | (given or {}) if turns > 1 else _WithDefaults(given or {}, added)


class _WithDefaults(dict[Any, Any]):
    """Answers for the keys of `defaults` without listing them, so that it still equals the data's column."""

    def __init__(self, items: dict[Any, Any], defaults: dict[str, Any]) -> None:
        super().__init__(items)
        self._defaults = defaults

    def __missing__(self, key: Any) -> Any:
        return self._defaults[key]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or key in self._defaults

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(key, self._defaults.get(key, default))

    def copy(self) -> Self:
        return type(self)(self, self._defaults)
