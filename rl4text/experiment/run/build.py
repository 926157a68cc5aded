"""Builds a run's agent, loop and callbacks from its plan."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rl4text.agents.on_demand import AgentOnDemand
from rl4text.data.load import source_weights
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.checks.refusals import curriculum_class
from rl4text.experiment.run.display import hide_loading_bars
from rl4text.parallel import ranks
from rl4text.support.environ import expand
from rl4text.support.settings import IdAndArgs, SettingError, at_key
from rl4text.support.user_code import load_object
from rl4text.training.decks import Deck, decks_of
from rl4text.training.learner import Learner
from rl4text.training.loop import Loop

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback


@contextlib.contextmanager
def started_agent(plan: Plan) -> Iterator[AgentOnDemand]:
    """Starts the agent and loads its rewards, so that a broken reward fails before the model loads."""
    hide_loading_bars()
    with contextlib.closing(AgentOnDemand(plan.start_agent, plan.environments)) as agent:
        agent.scorers()
        yield agent


def make_loop(plan: Plan) -> Loop:
    run = plan.config.run
    loop = Loop(Learner.from_setup(plan, run.seed), plan.config.env.n_envs, run.max_failure_rate)
    loop.tasks.decks, loop.tasks.encode, loop.tasks.stored = make_decks(plan), plan.encode, plan.stored
    return loop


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


def make_callbacks(plan: Plan) -> list["BaseCallback"]:
    """Builds the SB3 callbacks of `run.callbacks`. Under torchrun only the first rank has any."""
    entries = plan.config.run.callbacks if ranks.is_first() else []
    return [_callback(index, settings) for index, settings in enumerate(entries)]


def _callback(index: int, settings: IdAndArgs) -> "BaseCallback":
    """Builds one callback from an instance, a class or a function that returns one."""
    from stable_baselines3.common.callbacks import BaseCallback

    key = ("run", "callbacks", index)
    found = load_object(settings.id) if isinstance(settings.id, str) else settings.id
    try:
        callback = found if isinstance(found, BaseCallback) else found(**expand(settings.args))
    except TypeError as error:
        raise SettingError(key, f"{{key}} cannot be made from its args: {error}") from None
    if not isinstance(callback, BaseCallback):
        raise SettingError(key, f"{{key}} should make an SB3 BaseCallback, not {callback!r}.")
    return callback
