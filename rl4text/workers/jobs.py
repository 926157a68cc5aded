"""What a worker is asked to do, and how it does it, in whichever process."""

import itertools
import traceback
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from rl4text.errors import RewardError, RunError, UsageError
from rl4text.workers import pickling
from rl4text.workers.deadlines import Overdue, Timer

BUILD = -1
"""The position of a job's service, where that has to be built. Its result is None, or the `Failure` to build it."""

RawResult = tuple[int, int, bytes]
"""An order's id, an item's position in it, and its pickled result or `Failure`."""

Place = Literal["main", "loop", "side"]
"""Where a worker makes a call. On its main thread, items take turns. On that thread's loop, they overlap as coroutines.
A side thread is for calls that run no code of the user's: they have no deadline, and never wait for such code."""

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
class MethodCall:
    """`method(item, *args)` of a service, for each item."""

    method: str
    args: tuple[Any, ...] = ()
    on: Place = "main"
    reseeds: bool = False
    """Whether it seeds the global generators. With no workers they are the caller's, and are put back."""
    is_repeatable: bool = True
    """Whether an item may be sent again after its worker has ended. If not, its result is then `Interrupted`."""
    uses_threads: bool = False
    """Whether the user's code runs on threads. Then any unfinished item may be the cause of a worker's crash."""


class Order(NamedTuple):
    """A job as it travels."""

    id: int
    key: int
    """The service's."""
    slot: int
    """The number that the service is built with."""
    size: int
    timeout: float
    """Seconds for each item, from when it starts."""
    on: Place
    builder: bytes
    """Given where the service is to be built first."""
    body: bytes
    """The call and its items, pickled."""


class Died(Exception):
    """A worker crashed, or one of its calls is overdue."""

    def __init__(self, cause: str, suspects: Collection[tuple[int, int]]) -> None:
        """`suspects` are by order and position: the call that held the main thread, or else all that were waiting."""
        super().__init__(cause, suspects)
        self.cause, self.suspects = cause, suspects


class Lost(Exception):
    """A worker is out of reach, with its machine perhaps, and nothing says that its job is to blame."""


@dataclass(frozen=True)
class Failure:
    """Why an item has no result."""

    message: str
    kind: type[Exception] = RunError
    """What to raise, for a caller that cannot go on without the result."""
    lingers: bool = False
    """Whether the work may still be going on, so that the worker must be replaced once it is idle."""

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


@dataclass(frozen=True)
class Interrupted(Failure):
    """The item's worker has ended, and the item is not known to be the cause."""

    is_suspect: bool = False


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or the `Failure`. `sys.exit` is a failure too; Ctrl-C is not."""
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Failure.of(error)


async def attempt_within(seconds: float | None, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Does as `attempt`, for a coroutine. Cancelling a late one does not stop its threads or processes."""
    try:
        return await Timer(seconds).wait(function(*args))
    except Overdue:
        return Failure(f"timed out after {seconds:g} s", lingers=True)
    except Exception as error:
        return Failure.of(error)


def unbuilt(service: Service, failure: Failure) -> Exception:
    if failure.kind is UsageError:
        return UsageError(failure.message)
    return failure.kind(f"{service.name} cannot load: {failure.message}")
