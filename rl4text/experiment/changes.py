"""What may differ between a run's config and the one that resumes it."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl4text.experiment.config import Config, plain
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.plan import Plan
from rl4text.models.settings import EvalSampling
from rl4text.parallel import ranks
from rl4text.rewards.builtin import BUILT_IN
from rl4text.support.settings import Key, Section, SettingError

_HARMLESS = {
    "run": "iterations epochs patience output eval_every save_every dump_rollouts max_failure_rate "
    "tensorboard callbacks trackers",
    "eval": "k",
    "env": "n_workers timeout tool_timeout tool_concurrency dispatch_size "
    "backend address cpus_per_worker gpus_per_worker runtime_env",
    "model": "device gradient_checkpointing shard compile",
    "algorithm": "micro_batch_size",
    "sampling": "max_batch max_cache_tokens url weights_folder merge_lora max_wait tolerance",
    "rewards": "timeout concurrency",
    "data": "train",  # The samples are compared instead, so their file may move.
}
"""By section, the keys that say how the work is done, or how much of it. So do all of `metrics`."""

_REMEDIES = {
    "env": "args max_prompt_length max_episode_length max_turns max_turn_length max_tool_output",
    "eval": "pass_on pass_threshold",
    "model": "precision",
    "rewards": "on_failure",
}
"""These change what is learned from here on, but not what the checkpoint means. So do `sampling` and `algorithm`."""

_FIXED_IN_ALGORITHM = ("id", "group_size", "gamma")
_HOW_BUILT_INS_RUN = ("api_key", "base_url", "batch_size", "device", "max_retries", "max_wait", "request")
"""Their other arguments say what a score means, by which the best checkpoint was chosen."""


class Change(NamedTuple):
    key: Key
    before: Any
    now: Any


def allowed(saved: Mapping[str, Any], resolved: Mapping[str, Any], config: Config, where: object) -> list[Change]:
    """The changes to put on record. One that would spoil the run is refused."""
    found = []
    for change in differences(_with_newer_keys(saved, config), resolved):
        if _is_harmless(change.key):
            continue
        if not _is_remedy(change.key, config):
            problem = f"was {change.before!r} in the run at {where}, and cannot become {change.now!r} on resume."
            raise SettingError(change.key, f"{{key}} {problem} To start anew, choose another run.output.")
        found.append(change)
    return found


def with_its_split(plan: Plan, config: Config, folder: RunFolder) -> Plan:
    """Version 0.1.0 held out rows, and not prompts. A run that it began keeps its split."""
    if config.data.eval_size is None or not ranks.from_first(folder.origin)["split_by_row"]:
        return plan
    first = Plan(config, split_by_row=True)
    if first.fingerprint != plan.fingerprint:
        message = "This run began under rl4text 0.1.0, and keeps its split, in which held-out prompts are trained on."
        logging.getLogger("rl4text").warning(message)
    return first


def differences(before: Any, now: Any, key: Key = ()) -> Iterator[Change]:
    """Each key at which two configs differ, with both its values."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for name in {**before, **now}:
            yield from differences(before.get(name), now.get(name), (*key, name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(*pair, (*key, index))
    elif before != now:
        yield Change(key, before, now)


def _with_newer_keys(saved: Any, section: Any) -> Any:
    """A key that did not exist when the run began counts as having had its default."""
    if isinstance(saved, list) and isinstance(section, list) and len(saved) == len(section):
        return [_with_newer_keys(*pair) for pair in zip(saved, section, strict=True)]
    if not (isinstance(saved, Mapping) and isinstance(section, Section)) or isinstance(section, EvalSampling):
        return saved
    fields = type(section).model_fields
    newer = {key: plain(fields[key].default) for key, _ in section if key not in saved}
    return {
        **{key: _with_newer_keys(value, getattr(section, str(key), None)) for key, value in saved.items()},
        **{key: value for key, value in newer.items() if key not in getattr(section, "unused_keys", ())},
    }


def _names(key: Key) -> list[str]:
    return [*(part for part in key if isinstance(part, str)), "", ""]


def _is_weight(key: Key) -> bool:
    return _names(key)[:3] == ["data", "train", "weight"]


def _is_harmless(key: Key) -> bool:
    if _is_weight(key):
        return False
    section, name, *_ = _names(key)
    if (section, name) == ("eval", "sampling"):
        return _is_harmless(key[1:])
    return section == "metrics" or name in _HARMLESS.get(section, "").split()


def _is_remedy(key: Key, config: Config) -> bool:
    section, name, argument, *_ = _names(key)
    if (section, name) == ("rewards", "args"):
        id = config.rewards[int(key[1])].id
        return not (isinstance(id, str) and id.lower() in BUILT_IN) or argument in _HOW_BUILT_INS_RUN
    if _is_weight(key) or (section, name, argument) == ("data", "curriculum", "args"):
        return True
    if section == "algorithm":
        return name not in _FIXED_IN_ALGORITHM
    return section == "sampling" or name in _REMEDIES.get(section, "").split()
