"""The signatures that reward functions are written in, and what each parameter is given."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from rl4text.errors import UsageError, suggestion
from rl4text.rewards import trl_chats, verifiers, verl
from rl4text.types import Completion

Getter = Callable[[Completion], Any]

GROUND_TRUTH_PARAMETERS = frozenset({"ground_truth", "ground_truths", "references"})
_NOT_BY_NAME = ("seed", "raw_turns", "response_template")
TRANSCRIPT: Mapping[str, Getter] = {name: attrgetter(name) for name in ("messages", "tool_calls", "result")}
"""For a function of any convention that names them. The peers put none in `**kwargs`, so neither do we."""


@dataclass(frozen=True)
class Convention:
    """A family of signatures, known by its parameters' names."""

    getters: Mapping[str, Getter]
    """Each parameter's value for one completion."""
    takes_lists: bool = False
    fills_kwargs: bool = True
    """Whether `**kwargs` gets the parameters that the function does not name."""
    if_named: Mapping[str, Getter] = field(default_factory=lambda: TRANSCRIPT)
    """Parameters that never go into `**kwargs`."""

    @property
    def names(self) -> set[str]:
        return {*self.getters, *self.if_named}


def plain_text(completion: Completion) -> str:
    """The text as RL4LMs decodes it: without special tokens."""
    return completion.text if completion.plain_text is None else completion.plain_text


OURS = Convention(
    {
        "completion": attrgetter("text"),
        **{name: attrgetter(f"sample.{name}") for name in ("prompt", "ground_truth", "references", "meta")},
        **{each.name: attrgetter(each.name) for each in fields(Completion) if each.name not in _NOT_BY_NAME},
    },
    fills_kwargs=False,
)
VERL = Convention(
    {
        "data_source": lambda completion: completion.sample.meta.get("data_source"),
        "solution_str": trl_chats.decoded,
        "ground_truth": attrgetter("sample.ground_truth"),
        "extra_info": verl.extra_info,
    }
)
VERL_BATCHED = Convention({f"{name}s": getter for name, getter in VERL.getters.items()}, takes_lists=True)
TRL = Convention(
    {
        "prompts": attrgetter("sample.prompt"),
        "completions": trl_chats.completion_of,
        "completion_ids": lambda completion: list(completion.episode_ids or completion.token_ids),
    },
    takes_lists=True,
    if_named={**TRANSCRIPT, "environments": lambda completion: SimpleNamespace(**completion.state)},
)
VERIFIERS = Convention(verifiers.GETTERS, if_named={**TRANSCRIPT, **verifiers.IF_NAMED})
TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Signature:
    """The parameters of a callable that can be given by name."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    positional_only: tuple[str, ...]
    takes_kwargs: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # Some functions written in C do not say.
            return cls((), (), (), takes_kwargs=True)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            positional_only=tuple(p.name for p in named if p.kind is p.POSITIONAL_ONLY and p.default is p.empty),
            takes_kwargs=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def refuse_unknown(self, args: Collection[str], owner: str) -> None:
        for key in args:
            if key not in self.names and not self.takes_kwargs:
                hint = suggestion(key, self.names) if self.names else "It takes none."
                raise UsageError(f"The reward {owner} has no argument {key}. {hint}")


def recognise(signature: Signature, given: Collection[str], owner: str) -> Convention:
    """Returns the convention that supplies every required parameter that is not `given`."""
    names = {name for name in signature.names if name not in given}
    required = [name for name in signature.required if name not in given]
    trl_names = {*TRL.getters, *TRL_HOOKS, "environments"}
    # TRL's other parameters are columns, which may bear any name, another convention's too.
    if trl_names & (names if "completions" in names else set(required)):
        return TRL
    if {"answer", "info", "task", "trace"} & {*required} and VERIFIERS.names >= {*required}:
        return VERIFIERS
    nearest = max((OURS, VERL, VERL_BATCHED), key=lambda c: (len(c.names & {*required}), len(c.names & names)))
    unknown = [name for name in required if name not in nearest.names]
    if names & nearest.getters.keys() and not unknown:
        return nearest
    if names & trl_names:
        return TRL
    problem = "none of its parameters has a known name."
    if "parser" in unknown:
        problem = "verifiers' parser is not supplied. Bind the environment's own with functools.partial."
    elif unknown:
        known = nearest.getters if names & nearest.getters.keys() else [*OURS.getters, *VERL.getters, *TRL.getters]
        problem = (
            f"{unknown[0]} is not a known name. {suggestion(unknown[0], known)} If it is a setting, give it in args."
        )
    raise UsageError(
        f"The reward {owner}({', '.join(signature.names)}) has an unsupported signature: {problem}\n"
        "A reward function takes completion, verl's solution_str or solution_strs, TRL's completions, "
        "or verifiers' trace. If this function returns the reward function, set factory to true."
    )
