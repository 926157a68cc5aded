"""Constructors whose annotations are enforced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pydantic import create_model

from rl4text.errors import UsageError
from rl4text.support.settings import Section

Init = TypeVar("Init", bound=Callable[..., None])


def checked(init: Init) -> Init:
    """Makes an `__init__` check its arguments as a config's keys are checked, and with the same messages."""
    parameters = list(inspect.signature(init).parameters.values())[1:]
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    arguments = create_model("Arguments", __base__=Section, **fields)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(init)
    def checking(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
            raise UsageError(f"Give {type(self).__name__} its arguments by name, once each: {', '.join(fields)}.")
        init(self, **dict(arguments.parse(dict(zip(positional, args, strict=False), **kwargs))))

    return cast(Init, checking)
