"""Refusals of a config that cannot work, each at the key to correct."""

import contextlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from rl4text.data.curricula import Curriculum, Difficulty
from rl4text.data.images import chat_with_images, open_images
from rl4text.envs.games import GameEnv
from rl4text.envs.registry import find_env, game_maker, is_game
from rl4text.envs.text_gen import TextGenEnv, has_replies
from rl4text.envs.textarena import TEXTARENA
from rl4text.envs.tools import Tool, with_methods_of
from rl4text.envs.turns import ONE_TURN_ONLY
from rl4text.errors import UsageError, suggestion
from rl4text.experiment.config import Config
from rl4text.models.tokenizer import sees_images
from rl4text.sampling.vllm import limits
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError
from rl4text.support.user_code import load_object
from rl4text.types import Sample


@contextlib.contextmanager
def at_key(*key: Any) -> Iterator[None]:
    """Says at which key a mistake stands."""
    try:
        yield
    except SettingError:
        raise
    except UsageError as error:
        raise SettingError(key, str(error)) from None


def checked_env(config: Config) -> tuple[type[TextGenEnv], dict[str, Any]]:
    """The environment's class, and the arguments that it gets beside the usual ones."""
    settings = config.env
    with at_key("env", "id"):
        found = find_env(TextGenEnv if settings.id is None else settings.id)
    if is_game(found):
        _check_game(config, found)
        return GameEnv, {"game": found, "game_args": expand(settings.args), "system": config.data.system}
    constructors = [vars(base)["__init__"] for base in found.__mro__[:-1] if "__init__" in vars(base)]
    known = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    if "tools" in settings.args and found is TextGenEnv:
        raise SettingError(["env", "args", "tools"], "{key} belongs in env.tools.")
    for name in settings.args.keys() - known:
        raise SettingError(["env", "args", name], f"unknown key {{key}}: {found.__name__} takes no such argument.")
    return found, expand(settings.args)


def _check_game(config: Config, game: Any) -> None:
    for key in "train", "eval":
        if getattr(config.data, key) is not None:
            problem = "does not apply to a game, which brings its own prompts. For a warm start, leave out env.id."
            raise SettingError(["data", key], f"{{key}} {problem}")
    with at_key("env", "args"):
        make = game_maker(game, expand(config.env.args))
    if str(config.env.id).startswith(TEXTARENA):  # Users' own code is first run in a worker.
        with at_key("env", "id"):
            make()


def checked_tools(config: Config, env_class: type[TextGenEnv]) -> list[Any]:
    """To describe the tools, and not to run them: methods are bound to an environment that was never set up."""
    stand_in, tools = object.__new__(env_class), []
    for index, source in enumerate(config.env.tools):
        with at_key("env", "tools", index):
            tools += [Tool(tool).function for tool in with_methods_of(stand_in, [source])]
    return tools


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
    """That the functions and classes which it names can be loaded."""
    code = {("algorithm", key): getattr(config.algorithm, key, None) for key in ("advantage", "loss")}
    for key, spec in [
        *code.items(),
        *((("run", "callbacks", i), c.id) for i, c in enumerate(config.run.callbacks)),
    ]:
        if isinstance(spec, str):
            with at_key(*key):
                load_object(spec)


def check_one_turn(config: Config, env_class: type[TextGenEnv], model_config: Any) -> None:
    if model_config.is_encoder_decoder and (config.env.tools or has_replies(env_class)):
        name = model_config.name_or_path or model_config.model_type
        raise SettingError(["env", "tools" if config.env.tools else "id"], ONE_TURN_ONLY.format(name=name))


def check_routers(config: Config, model_config: Any) -> None:
    if config.algorithm.router_loss_coef:
        from rl4text.models.routers import experts_per_token

        experts_per_token(model_config)


def check_engine(config: Config, sets: list[list[Sample]], model_config: Any, n_tokens: int) -> None:
    if config.sampling.engine == "vllm":
        limits.check_model(model_config, n_tokens)
        if sample := next((sample for samples in sets for sample in samples if sample.images), None):
            raise limits.refusal(f"take prompts with images, which sample {sample.id} has")


def check_images(sets: list[list[Sample]], model_config: Any) -> None:
    takes_images = sees_images(model_config) and not model_config.is_encoder_decoder
    for sample in (sample for samples in sets for sample in samples if sample.images or takes_images):
        if takes_images:
            chat_with_images(sample)  # Refuses a prompt that places more or fewer than there are.
            if sample.images:  # Text alone needs no pillow.
                open_images(sample, header_only=True)
            continue
        name = model_config.name_or_path or model_config.model_type
        problem = (
            "is an encoder-decoder model, which cannot have them" if model_config.is_encoder_decoder else "takes none"
        )
        advice = "Use a causal vision-language model, or leave them out by setting {key} to false."
        raise SettingError(["data", "images"], f"Sample {sample.id} has images, and {name} {problem}. {advice}")
