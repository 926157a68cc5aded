"""What a worker is asked to do, and how it does it, in whichever process."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rl4text.errors import RewardError, RunError, UsageError
from rl4text.workers import pickling

READY = -1
"""The position of a job's first result: None once the service is built, or the `Failure` to build it."""

Result = tuple[int, Any]
"""An item's position in its job, and its result or `Failure`."""

RawResult = tuple[int, bytes]
"""A result that is still pickled."""

_PACKAGE = str(Path(__file__).parents[1])
_keys = itertools.count()


class Service:
    """An object that each worker builds for itself, once, by calling `build` with its own number.

    A worker that stands in for a lost one builds a second, with that one's number.
    """

    def __init__(self, build: Callable[[int], Any], name: str) -> None:
        self.build, self.name, self.key = build, name, next(_keys)

    def builder(self) -> bytes:
        """Made anew for each worker, so that one that replaces another is built from the present state."""
        return pickling.dumps(self.build, self.name)


@dataclass(frozen=True)
class Call:
    """`method(item, *args)` of a service, for each item in turn.

    With an `overlap`, it is `method(items, *args)` instead, which has so many under way at once, begun in order, and
    yields results in any order.
    """

    method: str
    args: tuple[Any, ...] = ()
    overlap: int = 0


@dataclass(frozen=True)
class Order:
    """A job as it travels."""

    key: int
    """The service's."""
    slot: int
    """The number that the service is built with."""
    builder: bytes | None
    """Given where the service is to be built first."""
    body: bytes
    """The call and its items, pickled."""
    count: int
    timeout: float | None
    """Seconds that the worker may go without a result, once its service is built."""


class Lost(Exception):
    """A worker is out of reach, with its machine perhaps, and nothing says that its job is to blame."""


@dataclass(frozen=True)
class Failure:
    """Why an item has no result."""

    message: str
    kind: type[Exception] = RunError
    """What to raise, for a caller that cannot go on without the result."""
    lingers: bool = False
    """Whether the work may still be going on, so that the worker must be replaced once its job is done."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Our own errors explain themselves. Any other gives its traceback, from the first frame that is not ours."""
        for kind in UsageError, RewardError:
            if isinstance(error, kind):
                return cls(str(error), kind)
        frames = error.__traceback__
        while frames is not None and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            frames = frames.tb_next
        return cls("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def run(
    services: dict[Any, Any], key: Hashable, build: Callable[[], Any], call: Call, items: Sequence[Any]
) -> Iterator[Result]:
    """A job's results. `services` are those that this worker has built so far."""
    if key not in services:
        built = attempt(build)
        if isinstance(built, Failure):
            yield READY, built
            return
        services[key] = built
    yield READY, None
    method = getattr(services[key], call.method)
    if call.overlap:
        yield from method(items, *call.args)
    else:
        for position, item in enumerate(items):
            yield position, attempt(method, item, *call.args)


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or the `Failure`. `sys.exit` is a failure too; Ctrl-C is not."""
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Failure.of(error)
