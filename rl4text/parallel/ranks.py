"""The processes that torchrun starts: which one this is, how they join and leave, and what they tell each other.

Outside `joined` there is one rank, so one process runs the same code. Torch is imported late, as a config is checked
without it.
"""

import atexit
import contextlib
import datetime
import functools
import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import psutil

from rl4text.errors import Diverged, RewardError, RunError, UsageError
from rl4text.support.environ import LOCAL_RANK
from rl4text.workers import pickling
from rl4text.workers.threads import cores, default_workers

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
P = ParamSpec("P")

COLLECTIVE_TIMEOUT = datetime.timedelta(hours=2)
"""How long a rank waits for a slow one. One that dies is noticed at once, as its connections close."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OF_TORCHRUN = (*_PLACE, "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


# Who this process is.


@dataclass(frozen=True)
class Place:
    """Among all ranks, and among those of this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def share(self, count: int) -> range:
        """This rank's run of so many things. The first ranks get any that are left over."""
        each, extra = divmod(count, self.size)
        return range(self.rank * each + min(self.rank, extra), (self.rank + 1) * each + min(self.rank + 1, extra))


_joined: Place | None = None
_is_cut_off = False


def launched() -> bool:
    """Whether torchrun started this process."""
    return _joined is not None or "TORCHELASTIC_RUN_ID" in os.environ


def have_joined() -> bool:
    return _joined is not None


def place() -> Place:
    return _joined or (Place(*(int(os.environ[name]) for name in _PLACE)) if launched() else Place())


def is_first() -> bool:
    """The first rank is the one that writes."""
    return place().rank == 0


def first_only(function: Callable[P, None]) -> Callable[P, None]:
    """On the other ranks the function does nothing, and they do not wait for it."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        if is_first():
            function(*args, **kwargs)

    return guarded


def workers_here(total: int | None) -> int | None:
    """This rank's share of `env.n_workers`. By default a machine has as many as one process would start."""
    if _joined is None or total == 0:
        return total
    return max(1, default_workers() // _joined.local_size if total is None else len(_joined.share(total)))


# Joining and leaving.


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Under torchrun, makes the ranks one run. All leave together, and what ends one of them is raised in all."""
    global _joined
    if not launched() or have_joined():
        yield
        return
    here = place()
    _connect(here)
    with _as_one_of_several(here):
        _joined = here
        try:
            try:
                yield
            except BaseException as error:
                with contextlib.suppress(RunError):
                    _leave(_for_other_ranks(error, here.rank))
                raise
            if errors := _leave(None):
                raise errors[0]
        finally:
            _joined = None


def _connect(here: Place) -> None:
    """The group outlives a run, as a script may train again, and torchrun's store serves only one meeting."""
    import torch
    import torch.distributed as dist

    if _is_cut_off:
        raise RunError("The ranks have lost contact, and cannot meet again. Start torchrun again.")
    if on_gpus := torch.cuda.is_available():
        if here.local_size > torch.cuda.device_count():
            raise UsageError(f"Each of {here.local_size} ranks needs a GPU, and there are {torch.cuda.device_count()}.")
        torch.cuda.set_device(here.local_rank)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=COLLECTIVE_TIMEOUT)
        atexit.register(_disconnect)


def _disconnect() -> None:
    import torch.distributed as dist

    if dist.is_initialized() and not _is_cut_off:
        dist.destroy_process_group()


def _cut_off() -> None:
    """Gives up on the other ranks. They notice at the latest when this process ends.

    Destroying an NCCL group would wait for them, while they wait for this rank. Even aborting it may block.
    """
    global _is_cut_off
    from torch.distributed.distributed_c10d import _abort_process_group

    if not _is_cut_off:
        _is_cut_off = True
        (aborting := threading.Thread(target=_abort_process_group, daemon=True)).start()
        aborting.join(10)


@contextlib.contextmanager
def _as_one_of_several(here: Place) -> Iterator[None]:
    """Takes a share of the cores, leaves warnings to the first rank, and keeps torchrun's variables from workers, in
    which a library would take them for its own."""
    import torch

    # Unless its user chose a number, torchrun gives each rank one thread, however many cores there are.
    if os.environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
        torch.set_num_threads(max(1, cores() // here.local_size))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    names = [name for name in os.environ if name in _OF_TORCHRUN or name.startswith("TORCHELASTIC_")]
    hidden = {name: os.environ.pop(name) for name in names}
    os.environ[LOCAL_RANK] = str(here.local_rank)
    logger = logging.getLogger("rl4text")
    level = logger.level
    logger.setLevel(level if here.rank == 0 else logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        del os.environ[LOCAL_RANK]
        os.environ.update(hidden)


@dataclass
class _Leaving:
    """What a rank sends in place of the value that the others expect. So none waits for a rank that has given up."""

    error: BaseException | None
    for_good: bool = True


def _leave(error: BaseException | None) -> list[BaseException]:
    """Returns the ranks' errors. It waits for all, or torchrun would end the first rank while that is still saving."""
    with _signals_deferred():
        while True:
            messages = _exchange(_Leaving(error))
            if all(isinstance(message, _Leaving) and message.for_good for message in messages):
                return [message.error for message in messages if message.error is not None]


def regroup(error: BaseException | None) -> bool:
    """At a run's end, calls the other ranks away from whatever they are doing. Returns whether all have come."""
    mine = _Leaving(error and _for_other_ranks(error, place().rank), for_good=False)
    with contextlib.suppress(RunError), _signals_deferred():
        while True:
            messages = _exchange(mine)
            if all(isinstance(message, _Leaving) for message in messages):
                return not any(message.for_good for message in messages)
    return False


def _for_other_ranks(error: BaseException, rank: int) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt(*error.args)
    for kind in UsageError, Diverged, RewardError, RunError:
        if isinstance(error, kind):
            return kind(f"On rank {rank}: {error}")
    return RunError(f"Rank {rank} failed with {type(error).__name__}: {error}")


# What the ranks do together. All must make these calls, and in one order.


def gather(value: T) -> list[T]:
    """Every rank's value, by rank."""
    if _joined is None:
        return [value]
    messages = _exchange(value)
    for message in messages:
        if isinstance(message, _Leaving):
            raise message.error or RunError("Another rank has finished its run. All must run the same one.")
    if (steps := [one for one in messages if isinstance(one, _Step)]) and steps != steps[:1] * len(messages):
        raise UsageError(
            f"With model.shard, all ranks have to {steps[0].work} together, and only some tried to. "
            "A callback cannot, as it runs on the first rank alone."
        )
    return messages


@dataclass
class _Step:
    work: str


@contextlib.contextmanager
def meeting(work: str) -> Iterator[None]:
    """Around work that needs all ranks, also where a user's script asks for it after the run."""
    with contextlib.nullcontext() if have_joined() else joined():
        gather(_Step(work))
        yield


@contextlib.contextmanager
def in_step(work: str) -> Iterator[None]:
    """Around torch's own collectives, such as FSDP2's and DDP's, which a rank cannot leave half way.

    One that fails in here does not try to meet the others again.
    """
    with _signals_deferred(), meeting(work):
        try:
            yield
        except BaseException as error:
            _cut_off()
            if isinstance(error, RuntimeError) and ("gloo" in str(error) or type(error).__name__.startswith("Dist")):
                raise _lost_contact(error) from None
            raise


def from_first(compute: Callable[[], T]) -> T:
    """Computed on the first rank, and returned on all."""
    return gather(compute() if is_first() else None)[0]  # type: ignore[return-value]


def copy_from_first(weights: Iterable["Tensor"]) -> None:
    _in_place(weights, lambda dist, weight: dist.broadcast(weight, 0, async_op=True))


def add_up(tensors: Iterable["Tensor"]) -> None:
    """Each becomes its sum over the ranks."""
    _in_place(tensors, lambda dist, tensor: dist.all_reduce(tensor, async_op=True))


def _in_place(tensors: Iterable["Tensor"], start: Callable[[Any, "Tensor"], Any]) -> None:
    if _joined is not None:
        with _signals_deferred():
            gather(None)  # A rank that is leaving answers only this.
            with _connection() as dist:
                for work in [start(dist, tensor.detach()) for tensor in tensors]:
                    work.wait()


def _exchange(message: Any) -> list[Any]:
    body, bodies = pickling.dumps(message, "What the ranks exchange"), [b""] * place().size
    with _signals_deferred(), _connection() as dist:
        dist.all_gather_object(bodies, body)
    return [pickle.loads(body) for body in bodies]


@contextlib.contextmanager
def _connection() -> Iterator[Any]:
    import torch.distributed as dist

    if _is_cut_off:
        raise RunError("The ranks have lost contact.")
    try:
        yield dist
    except RuntimeError as error:
        _cut_off()
        raise _lost_contact(error) from None


def _lost_contact(error: RuntimeError) -> RunError:
    return RunError(f"Rank {place().rank} lost contact with another, which has probably died: {error}")


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """An exchange is several messages, and a rank that stopped between them would leave the others out of step."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)
