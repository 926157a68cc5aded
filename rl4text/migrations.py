"""All that is needed only to open what earlier releases stored, in formats 1 and 2. `tests/released` holds examples.

To change a default, add its key to `_CHANGED_DEFAULTS`, or to `_UNSET_MEANT` if it is new or was null. Runs of format 3
and later need no entry, as their `origin.json` has every default that they began with.
"""

import hashlib
import json
import logging
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.data.splits import prompt_key
from rl4text.errors import UsageError
from rl4text.support.settings import SettingError
from rl4text.types import Sample

logger = logging.getLogger("rl4text")

_CHANGED_DEFAULTS = (
    *("data.chat", "env.n_envs", "env.max_prompt_length", "env.max_episode_length"),
    *("algorithm.learning_rate", "algorithm.overlong_buffer"),
)
"""A stored run keeps its saved value of these keys, unless the config that resumes it names another."""

_UNSET_MEANT: dict[str, Any] = {
    "model.replay_experts": False,
    "env.stop_at_turn_end": False,
    "data.last_turn": "continue",
    "data.strict": False,
    "data.chat_columns": False,
    "data.show_ground_truth": True,
}
"""The value that gives the old behaviour, for each key that a saved config lacks or has as null."""


# A run's config and record.


def config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a saved config of format 1 or 2 with the values that its unset keys meant."""
    tree = {name: dict(section) if isinstance(section, Mapping) else section for name, section in saved.items()}
    for dotted, value in _unset_values(saved).items():
        section, key = dotted.split(".")
        if isinstance(tree.get(section), dict):
            tree[section][key] = value
    return without_outdated_keys(with_old_lora_targets(tree))


def with_old_lora_targets(tree: dict[str, Any]) -> dict[str, Any]:
    """Names peft's `all-linear` in a config or a checkpoint's record. Unlike today's default, it adapts routers."""
    lora = _at(tree, "model.lora")
    keys = {} if lora is True else lora
    if not isinstance(keys, Mapping) or (keys.get("peft_type") or "LORA") != "LORA":
        return tree
    return tree | {"model": {**tree["model"], "lora": {"target_modules": "all-linear", **keys}}}


def without_outdated_keys(tree: dict[str, Any]) -> dict[str, Any]:
    """Every old `config.yaml` has `tool_concurrency: 64`, which would now put tools on threads."""
    if _at(tree, "env.tool_concurrency") != 64:
        return tree
    return tree | {"env": {key: value for key, value in tree["env"].items() if key != "tool_concurrency"}}


def origin(record: Mapping[str, Any] | None, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns today's `origin.json` from one of format 2. Format 1 has none."""
    record = {"split_by_row": True} if record is None else record
    seed = _at(saved, "data.eval_seed")
    split = {
        "by_row": record["split_by_row"],
        "seed": _at(saved, "run.seed") if seed is None else seed,
        "size": _at(saved, "data.eval_size"),
        "train": _at(saved, "data.train"),
    }
    kept = {key: value for key in _CHANGED_DEFAULTS if (value := _at(saved, key)) is not None}
    return {
        "format": 2,
        "defaults": kept | _unset_values(saved),
        "code": record.get("code", {}),
        "prompts": record.get("prompts", {}),
        "old_split": split,
    }


def _unset_values(saved: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(_UNSET_MEANT)
    if _at(saved, "run.epochs") is None:
        values["run.iterations"] = 20
    if len(saved.get("rewards") or ()) > 1 and (_at(saved, "eval.k") or (_at(saved, "eval.n") or 1) > 1):
        values["eval.pass_on"] = "reward"
    return {key: value for key, value in values.items() if _at(saved, key) is None}


def _at(tree: Mapping[str, Any], dotted: str) -> Any:
    section, key = dotted.split(".")
    return tree[section].get(key) if isinstance(tree.get(section), Mapping) else None


# The split, which followed the seed.


def split(samples: list[Sample], old: Mapping[str, Any]) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples that a run trained on, and those that it held out. Format 1 split rows, and 2 prompts."""
    if (size := old["size"]) is None:
        return samples, []
    count = min(int(size) if size >= 1 else max(1, round(size * len(samples))), len(samples))
    drawn = random.Random(old["seed"]).sample(range(len(samples)), count)
    chosen = set(drawn) if old["by_row"] else _with_whole_prompts(samples, drawn)
    return [sample for n, sample in enumerate(samples) if n not in chosen], [samples[n] for n in sorted(chosen)]


def _with_whole_prompts(samples: list[Sample], drawn: list[int]) -> set[int]:
    keys = [prompt_key(sample) for sample in samples]
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    if len(groups) == 1:
        return set(drawn)
    chosen: set[int] = set()
    for index in drawn:
        if len(chosen) < len(drawn):
            chosen.update(groups[keys[index]])
    return chosen


def check_eval_size(old: Mapping[str, Any], size: float | None) -> None:
    if size is not None and size != old["size"]:
        raise UsageError(f"This run began under rl4text 0.1, and keeps its data.eval_size of {old['size']}.")


def check_split_holds(then: str, now: str) -> None:
    """Refuses to evaluate on a split that followed the rows' numbers, if the digest of the rows has changed."""
    if then != now:
        problem = "gives other samples than under rl4text 0.1, so what the run held out is no longer known."
        raise SettingError(["data", "train"], f"{{key}} {problem} Give data.eval, with data.eval_size=null.")


def warn_of_overlap(train: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    trained = set(map(prompt_key, train)) if held_out else set()
    if count := sum(prompt_key(sample) in trained for sample in held_out):
        message = "This run began under rl4text 0.1, and keeps its split, in which %d held-out samples are trained on."
        logger.warning(message, count)


def check_samples(record: Mapping[str, Any], fingerprint: str, samples: Sequence[Sample], is_edited: bool) -> None:
    """Compares a checkpoint's training samples with today's. `is_edited` says if a file of them is newer than it."""
    if record["format"] > 2 or record["notes"].get("samples") == fingerprint:
        return
    has_chats = any(not isinstance(sample.prompt, str) for sample in samples)
    if record["format"] == 2 and (is_edited or not has_chats):
        raise SettingError(["data", "train"], "{key} gives other samples than the run began with.")
    logger.warning(
        "data.train gives other samples than it did under rl4text 0.1, which read some rows otherwise. "
        "The run goes on with the new ones."
    )


def check_held_out(dump: Path, samples: Sequence[Sample]) -> None:
    """Compares the held-out prompts with those in an evaluation's dump, which is their only record."""
    rows = map(json.loads, dump.read_bytes().splitlines()) if dump.exists() else ()
    if not {row["input"] for row in rows} <= {sample.prompt_text for sample in samples}:
        raise SettingError(["data", "eval"], "{key} gives other prompts than the run began with.")


# Checkpoints and models.


def checkpoint(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's record in today's form."""
    record = checkpoint_model(record)
    if record["format"] > 1:
        return record
    counters, keys = record.pop("counters"), record["trainer"].pop("algorithm")
    state = {
        "seed": counters["seed"],
        "tasks": {"seed": counters["seed"], "drawn": counters["prompts"]},
        "iterations": counters["iterations"],
        "adapted": {"kl_coef": counters["kl_coef"]} if keys.get("kl_target") else {},
    }
    return record | {"state": state, "algorithm": keys, "built_in": keys["id"]}


def checkpoint_model(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's record with its `model` in today's form."""
    return record if record.get("format", 3) > 2 else with_old_lora_targets(record)


def lora_of_state(settings: Any, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the `lora` of a state that stock SB3 saved, if its adapter is on other layers than those in `own`."""
    lora = with_old_lora_targets({"model": {"lora": settings.lora}})["model"]["lora"]
    differs = lora != settings.lora and any(".lora_" in name for name in own.keys() ^ saved.keys())
    return lora if differs and isinstance(settings.name, str) and any(".lora_" in name for name in saved) else None


def has_same_base(record: Mapping[str, Any], base: Callable[[], Any], *, has_adapter: bool) -> bool:
    """Compares the start of each pretrained tensor of a model with the digest in a checkpoint of format 1 or 2."""
    import torch

    from rl4text.parallel import shards

    if record["format"] > 2 or "weights" not in record.get("notes", {}):
        return True
    weights: Iterable[Any] = [weight for name, weight in base().named_parameters() if "lora_" not in name]
    is_rounded = "dtype" not in record["model"]["args"] and any(weight.dtype == torch.bfloat16 for weight in weights)
    if record["format"] == 1 and is_rounded:
        logger.warning(
            "This run began under rl4text 0.1, which held the adapter's base in float32. It goes on with the "
            "base in bfloat16, and cannot check that model.name still gives the same weights."
        )
        return True
    dtype = torch.bfloat16 if has_adapter and record["format"] == 2 else None
    starts = [shards.whole(weight).flatten()[:64].to(dtype=dtype).tolist() for weight in weights]
    return hashlib.sha256(repr(starts).encode()).hexdigest() == record["notes"]["weights"]


def is_current(model: Path, last_checkpoint: Path) -> bool:
    """Whether a run's `model/`, which does not say its step, was written after its last checkpoint."""
    return max(file.stat().st_mtime for file in [model, *model.iterdir()]) >= last_checkpoint.stat().st_mtime


def exported_config(folder: Path) -> Path | None:
    """Returns the file from which an export of format 2 tells how its model was prompted."""
    return file if (file := folder / "rl4text.yaml").is_file() else None
