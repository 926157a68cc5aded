"""Trains each run of a sweep in its own process, so that no run can affect another."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rl4text.errors import RunError, UsageError, printable
from rl4text.experiment.run.display import say
from rl4text.experiment.sweep.grid import SweepRun, plan_sweep
from rl4text.parallel import ranks

LOG = "train.log"


def sweep(config: str, arguments: Sequence[str], n_seeds: int | None, n_jobs: int) -> Iterator[Path]:
    """Runs the sweep and yields the report's path. Afterwards it raises if any run failed."""
    from rl4text.experiment.report import write_report

    if ranks.launched():
        raise UsageError("A sweep starts its own processes. Run it without torchrun, and with --jobs.")
    root, jobs = plan_sweep(config, arguments, n_seeds)
    waiting = [job for job in jobs if not job.is_finished]
    say(printable(f"{len(jobs) - len(waiting)} of the {len(jobs)} runs in {root} are finished."))
    if n_jobs > 1:
        _check_servers(waiting)
    failures = _Processes(root, jobs, min(n_jobs, len(waiting))).train(waiting)
    if begun := [job.folder for job in jobs if (job.folder / "metrics.jsonl").exists()]:
        yield write_report(begun, into=root)
    if failures:
        error = UsageError if set(failures.values()) == {2} else RunError
        advice = "The same command tries them again."
        raise error(f"{len(failures)} of the {len(jobs)} runs failed: {'; '.join(failures)}. {advice}")


def _check_servers(jobs: Sequence[SweepRun]) -> None:
    samplings = [job.source.config.sampling for job in jobs]
    urls = [url for sampling in samplings if sampling.engine == "vllm" for url in sampling.url]
    if len(set(urls)) < len(urls):
        raise UsageError("Runs on one vLLM server would overwrite each other's weights. Leave out --jobs.")


class _Processes:
    """Trains `size` runs at a time. A signal is forwarded to the runs, which save and exit, and then raised."""

    def __init__(self, root: Path, jobs: Sequence[SweepRun], size: int) -> None:
        self.root, self.jobs, self.size = root, jobs, size
        self.running: dict[int, tuple[SweepRun, subprocess.Popen[bytes]]] = {}
        self.stopped_by: int | None = None

    def train(self, jobs: Sequence[SweepRun]) -> dict[str, int]:
        """Returns the exit status of each run that failed, by its name."""
        waiting, failures = list(jobs), {}
        with self._passing_signals_on():
            while self.running or (waiting and not self.stopped_by):
                for slot in range(self.size):
                    if slot not in self.running and waiting and not self.stopped_by:
                        job = waiting.pop(0)
                        if (problem := self._obstacle(job)) is None:
                            say(f"Training {self._name(job)} ({len(jobs) - len(waiting)} of {len(jobs)})")
                            self._start(job, slot)
                        else:
                            say(printable(f"{self._name(job)} is not trained. {problem}"))
                            failures[self._name(job)] = 2
                time.sleep(0.05)
                for slot, (job, process) in list(self.running.items()):
                    if process.poll() is not None and (status := self._end(slot)):
                        failures[self._name(job)] = status
        if self.stopped_by:
            say("The sweep is stopped. The same command goes on with it.")
            raise KeyboardInterrupt(self.stopped_by)
        return failures

    def _obstacle(self, job: SweepRun) -> str | None:
        """Returns why the job would not be comparable with the earlier runs, or None."""
        try:
            for other in self.jobs:
                other.check_inputs()
        except UsageError as error:
            return str(error)
        return None if job.is_as_planned else f"{job.config} has changed since the sweep began."

    def _start(self, job: SweepRun, slot: int) -> None:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.mark(finished=False)
        # Without -P, a user's file in the working directory could shadow a module.
        command = [
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.child",
            json.dumps([job.config, job.overrides, job.left_out, job.first_seed]),
        ]
        with (job.folder / LOG).open("ab") if self.size > 1 else contextlib.nullcontext() as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log or 2,
                stderr=log,
                env=os.environ | share_of_machine(slot, self.size),
                start_new_session=True,  # Otherwise Ctrl-C would reach it twice, which skips the save.
            )
        self.running[slot] = job, process
        if self.stopped_by:
            process.send_signal(self.stopped_by)

    def _end(self, slot: int) -> int:
        job, process = self.running.pop(slot)
        process.communicate()
        job.mark(finished=process.returncode == 0)
        if process.returncode and not self.stopped_by:
            say(f"{self._name(job)} failed, with the exit status {process.returncode}.")
            if self.size > 1:
                last = (job.folder / LOG).read_text(errors="replace").splitlines()[-5:]
                say(printable("\n  ".join([f"{job.folder / LOG} ends:", *last])))
        return process.returncode

    def _name(self, job: SweepRun) -> str:
        return str(job.folder.relative_to(self.root))

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        def pass_on(number: int, _frame: object) -> None:
            self.stopped_by = number
            for _, process in self.running.values():
                process.send_signal(number)

        numbers = [number for number in ranks.STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, pass_on) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def share_of_machine(slot: int, size: int) -> dict[str, str]:
    """Returns environment variables that give one of `size` runs its share of cores, and one listed GPU."""
    if size == 1:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // size))}
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = listed.split(",")
        share["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
    return share
