"""Refusals of a model, an environment and samples that cannot work together, each at the key to correct."""

import inspect
from typing import Any

from rl4text.agents.endpoint.user_agent import UserAgent
from rl4text.data.encoding.images import chat_with_images, open_images
from rl4text.envs.games import GameEnv
from rl4text.envs.openenv import OpenEnvAdapter, OpenEnvSettings, find_server
from rl4text.envs.registry import find_env, game_maker, is_for_trl, is_game
from rl4text.envs.settings import OPENENV
from rl4text.envs.text_gen import TextGenEnv, has_replies
from rl4text.envs.textarena import TEXTARENA
from rl4text.envs.tools import load_tools, with_methods_of
from rl4text.envs.trl import TrlEnv
from rl4text.envs.turns import ONE_TURN_ONLY
from rl4text.models.tokenizer import sees_images
from rl4text.sampling.vllm import limits
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import SettingError, at_key
from rl4text.training.config import LearnerConfig
from rl4text.types import Sample


def checked_env(config: LearnerConfig) -> tuple[type[TextGenEnv], dict[str, Any]]:
    """The environment's class, and the arguments that it gets beside the usual ones."""
    settings, system = config.env, {"system": config.data.system}
    if isinstance(settings.id, str) and settings.id.startswith(OPENENV):
        args = OpenEnvSettings.parse(expand(settings.args), "env", "args")
        with at_key("env", "id"):
            return OpenEnvAdapter, {"server": find_server(settings.id.removeprefix(OPENENV), args), **system}
    with at_key("env", "id"):
        found = find_env(TextGenEnv if settings.id is None else settings.id)
    if is_for_trl(found, has_data=config.data.train is not None or config.data.eval is not None):
        with at_key("env", "args"):
            return TrlEnv, {"factory": game_maker(found, expand(settings.args)), **system}
    if is_game(found):
        _check_game(config, found)
        return GameEnv, {"game": found, "game_args": expand(settings.args), **system}
    constructors = [vars(base)["__init__"] for base in found.__mro__[:-1] if "__init__" in vars(base)]
    known = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    if "tools" in settings.args and found is TextGenEnv:
        raise SettingError(["env", "args", "tools"], "{key} belongs in env.tools.")
    for name in settings.args.keys() - known:
        raise SettingError(["env", "args", name], f"unknown key {{key}}: {found.__name__} takes no such argument.")
    return found, expand(settings.args)


def _check_game(config: LearnerConfig, game: Any) -> None:
    for key in "train", "eval":
        if getattr(config.data, key) is not None:
            problem = "does not apply to a game, which brings its own prompts. For a warm start, leave out env.id."
            raise SettingError(["data", key], f"{{key}} {problem}")
    with at_key("env", "args"):
        make = game_maker(game, expand(config.env.args))
    if str(config.env.id).startswith(TEXTARENA):  # Users' own code is first run in a worker.
        with at_key("env", "id"):
            make()


def checked_agent(config: LearnerConfig) -> UserAgent | None:
    if config.env.agent is None:
        return None
    with at_key("env", "agent"):
        require("uvicorn", "agents")
        return UserAgent(config.env.agent, config.data)


def checked_tools(config: LearnerConfig, env_class: type[TextGenEnv]) -> list[Any]:
    """To describe the tools, and not to run them: methods are bound to an environment that was never set up."""
    stand_in, tools = object.__new__(env_class), list[Any]()
    for index, source in enumerate(config.env.tools):
        with at_key("env", "tools", index):
            tools += load_tools(*with_methods_of(stand_in, [source]))
    return tools


def check_one_turn(config: LearnerConfig, env_class: type[TextGenEnv], model_config: Any) -> None:
    if model_config.is_encoder_decoder and (config.env.tools or config.env.agent or has_replies(env_class)):
        name = model_config.name_or_path or model_config.model_type
        key = "tools" if config.env.tools else "agent" if config.env.agent else "id"
        raise SettingError(["env", key], ONE_TURN_ONLY.format(name=name))


def check_routers(config: LearnerConfig, model_config: Any) -> None:
    if config.algorithm.router_loss_coef:
        from rl4text.models.forward.routers import experts_per_token

        experts_per_token(model_config)


def check_engine(config: LearnerConfig, sets: list[list[Sample]], model_config: Any, n_tokens: int) -> None:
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
