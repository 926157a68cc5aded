"""What may differ between a run's config and the one that resumes it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl4text.algorithms.base import Algorithm
from rl4text.data.settings import lists_sources
from rl4text.experiment.config.paths import built_in_taking, names_in
from rl4text.experiment.config.schema import Config, plain
from rl4text.experiment.config.shareable import hidden
from rl4text.models.settings import EvalSampling
from rl4text.support.settings import Key, Section, SettingError, listed

_HARMLESS = {
    "run": "iterations epochs patience output eval_every save_every dump_rollouts max_failure_rate "
    "keep_checkpoints tensorboard callbacks trackers",
    "eval": "k",
    "env": "n_workers timeout tool_timeout tool_concurrency dispatch_size "
    "backend address endpoint_host cpus_per_worker gpus_per_worker runtime_env",
    "model": "device gradient_checkpointing shard compile",
    "algorithm": "micro_batch_size",
    "sampling": "max_batch max_cache_tokens url weights_folder merge_lora max_wait tolerance",
    "rewards": "timeout concurrency",
    "data": "train eval",  # The samples are compared instead, so their files may move.
}
"""By section, the keys that say how the work is done, or how much of it. So do all of `metrics`."""

_REMEDIES = {
    "env": "args max_prompt_length max_episode_length max_turns max_turn_length max_tool_output",
    "eval": "pass_on pass_threshold",
    "model": "precision float32_head replay_experts",
    "rewards": "on_failure",
}
"""These change what is learned from here on, but not what the checkpoint means. So do `sampling` and `algorithm`."""

_FIXED_IN_ALGORITHM = ("id", "group_size", "gamma")
_HOW_BUILT_INS_RUN = ("api_key", "base_url", "batch_size", "device", "max_retries", "max_wait", "request")
"""Their other arguments say what a score means, by which the best checkpoint was chosen."""


_PRIVATE = "<private>"


class Change(NamedTuple):
    key: Key
    before: Any
    now: Any


def allowed(saved: Mapping[str, Any], resolved: Mapping[str, Any], config: Config, where: object) -> list[Change]:
    """Returns the changes to put on record, without private texts. One that would spoil the run is refused."""
    found = []
    for change in all_of(saved, resolved, config):
        if may_change_freely(change.key):
            continue
        key, before, now = change = shown(change, saved, resolved)
        if not _is_remedy(key, resolved):
            problem = f"was {before!r} in the run at {where}, and cannot become {now!r} on resume."
            advice = f"For a new run from its weights, set model.name={where} and another run.output."
            raise SettingError(key, f"{{key}} {problem} {advice}")
        found.append(change)
    return found


def all_of(saved: Mapping[str, Any], resolved: Mapping[str, Any], config: Config) -> Iterator[Change]:
    for change in differences(_with_newer_keys(saved, config), resolved):
        yield change
        # Where the list of sources has another length, nothing has looked inside it.
        for section in ("env", "rewards") if change.key in (("data", "train"), ("data", "eval")) else ():
            before, now = (sections_of_sources(given, section) for given in change[1:])
            yield from [Change((*change.key, section), before, now)] if before != now else []


def sections_of_sources(given: Any, section: str) -> list[Any]:
    """Lists what the sources in a saved `data.train` or `data.eval` have of their own for one of its sections."""
    sources = listed(given) if isinstance(given, Mapping) or (isinstance(given, list) and lists_sources(given)) else []
    return [source[section] for source in sources if isinstance(source, Mapping) and section in source]


def shown(change: Change, before: Mapping[str, Any], now: Mapping[str, Any]) -> Change:
    """Returns a change between these two configs as it may be printed."""
    values = zip(change[1:], (before, now), strict=True)
    return Change(
        change.key, *(value if hidden(value, change.key, tree) == value else _PRIVATE for value, tree in values)
    )


def affects_evaluation(key: Key, config: Config) -> bool:
    """Whether evaluations before and after a change of this key may mean different things."""
    section, name, argument, *_ = _names(key)
    if section == "algorithm":  # Such as DPO's `beta`, where its loss ranks the steps.
        return not config.rewards and name not in Algorithm.model_fields and not config.algorithm.needs_rewards
    return section in ("env", "sampling") or (section == "rewards" and argument not in _HOW_BUILT_INS_RUN)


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
    return [*names_in(key), "", ""]


def _is_weight(key: Key) -> bool:
    return _names(key)[:3] == ["data", "train", "weight"]


def may_change_freely(key: Key) -> bool:
    if _is_weight(key):
        return False
    section, name, *_ = names = _names(key)
    if names[-4:-2] == ["args", "revision"] and (section == "model" or name == "teacher"):
        return True  # The weights are compared instead.
    if (section, name) == ("algorithm", "teacher"):
        return names[2] in _HARMLESS["model"].split()
    if (section, name) == ("eval", "sampling"):
        return may_change_freely(key[1:])
    return section == "metrics" or name in _HARMLESS.get(section, "").split()


def _is_remedy(key: Key, resolved: Mapping[str, Any]) -> bool:
    section, name, argument, *_ = _names(key)
    if (section, name) == ("rewards", "args"):
        return not built_in_taking(key, resolved) or argument in _HOW_BUILT_INS_RUN
    if _is_weight(key) or (section, name, argument) == ("data", "curriculum", "args"):
        return True
    if section == "algorithm":
        return name not in _FIXED_IN_ALGORITHM
    return section == "sampling" or name in _REMEDIES.get(section, "").split()
