"""From a plan to the objects of a run: its environments, trainer and callbacks."""

import contextlib
import functools
import inspect
from collections.abc import Iterator

from stable_baselines3.common.callbacks import BaseCallback

from rl4text.data.load import source_weights
from rl4text.experiment.checks import at_key, curriculum_class
from rl4text.experiment.display import hide_loading_bars
from rl4text.experiment.plan import Plan
from rl4text.parallel import ranks, shards
from rl4text.sb3.named import trainer_class
from rl4text.sb3.policy import TextPolicy
from rl4text.sb3.trainer import Trainer
from rl4text.sb3.vec_env import TextVecEnv
from rl4text.support.environ import expand
from rl4text.support.settings import IdAndArgs, SettingError
from rl4text.support.user_code import load_object
from rl4text.training.decks import Deck, decks_of


@contextlib.contextmanager
def started_envs(plan: Plan) -> Iterator[TextVecEnv]:
    """In their workers, with their rewards loaded."""
    hide_loading_bars()
    settings = plan.config.env.for_workers
    settings["n_workers"] = ranks.workers_here(settings["n_workers"])
    with contextlib.closing(TextVecEnv(plan.env_fns(), **settings)) as env:
        for scorer in filter(None, dict.fromkeys(env.environments.scorers())):
            scorer.load()
        yield env


def make_trainer(plan: Plan, env: TextVecEnv) -> Trainer:
    config = plan.config
    trainer = trainer_class(config.algorithm)(
        TextPolicy,
        env,
        policy_kwargs={"model": config.model, "sampling": config.sampling},
        max_failure_rate=config.run.max_failure_rate,
        seed=config.run.seed,
        id=config.algorithm,
    )
    # A script may have given each rank other random ones.
    ranks.copy_from_first(weight for weight in trainer.loop.parameters() if not shards.is_sharded(weight))
    trainer.loop.policy.chat_template_kwargs = config.data.chat_template_kwargs
    tasks = trainer.loop.tasks
    tasks.decks, tasks.encode, tasks.stored = make_decks(plan), plan.encoder, plan.stored
    return trainer


def make_decks(plan: Plan) -> list[Deck]:
    settings, make = plan.config.data, None
    if (given := settings.curriculum) is not None:
        make = functools.partial(curriculum_class(given.id), **expand(given.args))
        try:
            inspect.signature(make).bind(plan.train)
        except (TypeError, ValueError):
            problem = f"does not fit the arguments of {make.func.__name__}{inspect.signature(make.func)}."
            raise SettingError(["data", "curriculum", "args"], f"{{key}} {problem}") from None
    with at_key("data"):
        return decks_of(plan.train, source_weights(settings), settings.shuffle, make)


def make_callbacks(plan: Plan) -> list[BaseCallback]:
    """Under torchrun only the first rank has any."""
    entries = plan.config.run.callbacks if ranks.is_first() else []
    return [_callback(index, settings) for index, settings in enumerate(entries)]


def _callback(index: int, settings: IdAndArgs) -> BaseCallback:
    """From a callback, or from a class or function that makes one."""
    key = ("run", "callbacks", index)
    found = load_object(settings.id) if isinstance(settings.id, str) else settings.id
    try:
        callback = found if isinstance(found, BaseCallback) else found(**expand(settings.args))
    except TypeError as error:
        raise SettingError(key, f"{{key}} cannot be made from its args: {error}") from None
    if not isinstance(callback, BaseCallback):
        raise SettingError(key, f"{{key}} should make an SB3 BaseCallback, not {callback!r}.")
    return callback
