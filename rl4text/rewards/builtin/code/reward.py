"""Runs the ground truth's tests on a completion's code."""

from collections.abc import Sequence
from typing import Literal

from rl4text.rewards.base import Reward, SingleReward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._thinking import reply
from rl4text.rewards.builtin.code.completion import solution
from rl4text.rewards.builtin.code.ground_truth import tests_of
from rl4text.support.sandbox import Sandbox
from rl4text.support.settings import Count, Positive
from rl4text.types import Completion, Sample, Score

_HARNESS = [f"{__package__}.{name}" for name in ("values", "shared", "remote", "harness")]


class Code(SingleReward):
    """1 if the completion's Python passes all of the tests, and otherwise 0 or, with `score="share"`, the share passed.

    Code scores 0 if one test takes over `time_limit` seconds of CPU time. `memory_limit` is in MiB. With `sandbox`
    false, the code runs with the user's own permissions.
    """

    needs_ground_truth = True
    timeout = 1800.0
    """The sandbox ends slow code itself. The pool's usual deadline would fail right code on a busy machine."""

    @checked
    def __init__(
        self,
        *,
        score: Literal["all", "share"] = "all",
        time_limit: Positive = 5.0,
        memory_limit: Count = 1024,
        sandbox: bool = True,
    ) -> None:
        self._share = score == "share"
        self._sandbox = Sandbox.parse({"time_limit": time_limit, "memory_limit": memory_limit, "sandbox": sandbox})

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        self._sandbox.check()
        for sample in samples:
            tests_of(sample)

    def _load(self) -> Reward:
        self._sandbox.check()
        return self

    def _score(self, completion: Completion) -> Score | None:
        if (tests := tests_of(completion.sample)) is None:
            return None
        job = {
            "tests": {"kind": tests.kind, "cases": tests.cases, "names": tests.names, "setup": tests.setup},
            "sources": solution(reply(completion), tests.names, tests.starter),
            "run_all": self._share,
        }
        verdicts, exceeded = self._sandbox.run(_HARNESS, job, parts=len(tests.cases))
        share = 0.0 if exceeded else verdicts.count("1") / len(tests.cases)
        extras = {"accuracy": float(share == 1), "timed_out": float(exceeded == "time")}
        return Score(share if self._share else extras["accuracy"], extras=extras)
