"""Which thread each environment of a worker lives on, so that one may wait while the others go on."""

import contextlib
import contextvars
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import gymnasium

from rl4text.envs.history import History, env_of
from rl4text.envs.host import Host
from rl4text.envs.text_gen import TextGenEnv, has_replies
from rl4text.envs.whole_turns import is_plain
from rl4text.workers import main_thread
from rl4text.workers.main_thread import NeedsMainThread, call_aside, on_main, on_trial


class ThreadedHost:
    """A `Host` as a pool's service.

    A user's environment with tools or replies is built and played on a thread of its own, and any other on the main
    thread. A plain one has no code of the user's, so it is built on the main thread and played on any.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        histories: defaultdict[int, History],
        n_workers: int,
        slot: int,
    ) -> None:
        self._host, self._histories, self._main = Host(env_fns), histories, main_thread.main
        self._threads: dict[int, Executor] = {}
        self._shared = ThreadPoolExecutor(1, "rl4text-envs")
        own = range(slot, len(env_fns), n_workers)
        wants_thread = bool(own) and _will_converse(env_fns[slot])
        for index in own:
            if not (wants_thread and self._built_aside(index)):
                self._host.build(index, histories[index])
                env = self._host.envs[index]
                wants_thread = not wants_thread and index == slot and _overlaps(env) and not _is_ours(env)
        for index in [index for index in histories if index >= len(env_fns) and index % len(env_fns) in own]:
            self._host.build(index, histories[index])

    def thread_for(self, item: Any) -> Executor:
        assert self._main is not None
        index = env_of(item)
        if index not in self._threads:
            env: Any = self._host.envs[index % self._host.n_envs]
            if _is_ours(env) and _overlaps(env):
                self._threads[index] = ThreadPoolExecutor(1, "rl4text-env")
            elif _is_ours(env) and not (env.unwrapped._converses or self._host.scores_in_step(index)):
                self._threads[index] = self._shared
        return self._threads.setdefault(index, self._main)

    def do(self, item: Any, method: str) -> Any:
        """An environment that turns out to need the main thread is built again there, and stays."""
        function, index = getattr(self._host, method), env_of(item)
        if (call := call_aside()) is None or self.thread_for(item) is self._main:
            return on_main(function, item)
        with contextlib.suppress(NeedsMainThread):
            with on_trial(keeps_its_thread=True):
                result = function(item)
            self._histories[index].remember(method, item, result)
            return result
        self._threads[index] = self._main  # type: ignore[assignment]
        with call.deadline.replaced(math.inf):
            self._drop(index)
            on_main(self._host.build, index, self._histories[index])
        return on_main(function, item)

    def _built_aside(self, index: int) -> bool:
        def build() -> bool:
            with contextlib.suppress(NeedsMainThread), on_trial(keeps_its_thread=True):
                self._host.build(index, self._histories[index])
                if self._host.envs[index].unwrapped._toolbox.concurrency > 1:  # type: ignore[attr-defined]
                    return True
            self._drop(index)
            return False

        if self._main is None:
            return False
        thread = ThreadPoolExecutor(1, "rl4text-env")
        if is_built := self._main.wait(thread.submit(contextvars.copy_context().run, build)):
            self._threads[index] = thread
        return is_built

    def _drop(self, index: int) -> None:
        """It may hold what the next one needs, such as a port."""
        with contextlib.suppress(Exception):
            self._host.close(index)


def _will_converse(env_fn: Any) -> bool:
    """Whether it makes a user's environment with tools or replies, as far as that shows before it is called."""
    kind, keys = (env_fn.func, env_fn.keywords) if isinstance(env_fn, functools.partial) else (env_fn, {})
    if not (isinstance(kind, type) and issubclass(kind, TextGenEnv)) or kind is TextGenEnv:
        return False
    return (has_replies(kind) or bool(keys.get("tools"))) and keys.get("tool_concurrency") != 1


def _overlaps(env: Any) -> bool:
    return env.unwrapped._converses and env.unwrapped._toolbox.concurrency > 1


def _is_ours(env: gymnasium.Env) -> bool:
    return type(env.unwrapped) is TextGenEnv and is_plain(env)
