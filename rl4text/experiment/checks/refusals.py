"""Refuses a config that cannot work, and names the key to correct."""

import logging
from typing import Any

from rl4text.data.curricula import Curriculum, Difficulty
from rl4text.errors import suggestion
from rl4text.experiment.config.schema import Config
from rl4text.support.settings import SettingError, at_key
from rl4text.support.user_code import load_object


def curriculum_class(id: Any) -> type[Curriculum]:
    key = "data", "curriculum"
    if isinstance(id, str) and id.lower() == "difficulty":
        return Difficulty
    with at_key(*key):
        found = load_object(id) if isinstance(id, str) and ":" in id else id
    if not (isinstance(found, type) and issubclass(found, Curriculum)):
        problem = f"should be difficulty, or a subclass of rl4text.Curriculum as file.py:Class, not {found!r}."
        raise SettingError(key, f"{{key}} {problem}")
    return found


def check_curriculum(config: Config) -> None:
    if (given := config.data.curriculum) is None:
        return
    algorithm, key = config.algorithm, ("data", "curriculum")
    if config.data.train is None:
        raise SettingError(key, "{key} chooses among the samples of data.train, which is not given.")
    if curriculum_class(given.id) is Difficulty and not (algorithm.is_sampled and algorithm.rows_per_prompt > 1):
        problem = f"difficulty compares a prompt's completions, and {algorithm.display_name} samples no groups."
        raise SettingError(key, f"{{key}}: {problem} Use an algorithm such as grpo.")


def check_pass_at_k(config: Config, reward_names: list[str]) -> None:
    name, warn = config.eval.pass_on, logging.getLogger("rl4text").warning
    if config.eval.ks and not config.pass_ks:
        warn("For pass@k with several rewards, set eval.pass_on to the one that says if an answer is right.")
    if config.eval.n > 1 and config.eval_sampling.temperature == 0:
        warn("At temperature 0, a prompt's eval.n completions are all the same, so every pass@k equals pass@1.")
    if (
        name not in (None, "reward")
        and reward_names
        and not any(f"{name}/".startswith(f"{own}/") for own in reward_names)
    ):
        advice = f"{suggestion(name, reward_names)} For one of a reward's extras, write reward/extra."
        raise SettingError(["eval", "pass_on"], f"{{key}} is {name}, which is no reward's name. {advice}")


def check_code(config: Config) -> None:
    """Checks that the functions and classes that the config names can be loaded."""
    code = {("algorithm", key): getattr(config.algorithm, key, None) for key in ("advantage", "loss")}
    for key, spec in [
        *code.items(),
        *((("run", "callbacks", i), c.id) for i, c in enumerate(config.run.callbacks)),
    ]:
        if isinstance(spec, str):
            with at_key(*key):
                load_object(spec)
