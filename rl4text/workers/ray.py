"""Workers on the nodes of a Ray cluster, each behind an actor: see `relay`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rl4text.errors import RunError, UsageError
from rl4text.workers import cluster, side_files
from rl4text.workers.jobs import Died, Lost, Order, RawResult
from rl4text.workers.relay import Relay, Shipment
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.snapshot import Snapshot

_PATIENCE = 30.0
"""Seconds for which a cluster may have no room. It may be busy, or growing."""
_CLOSING = 5.0


class _Placement:
    """One worker's CPUs and GPUs, and the actor on them. Ray finds them again elsewhere if their node is lost."""

    def __init__(self, resources: dict[str, float], runtime_env: dict[str, Any] | None, folder: Path | None) -> None:
        # Unlike an actor, a placement group tells a lack of room from a `runtime_env` that takes long to install.
        self.group = ray.util.placement_group([{name: amount for name, amount in resources.items() if amount}])
        self._options = {
            "num_cpus": resources["CPU"],
            "num_gpus": resources["GPU"],
            "runtime_env": _at_usual_priority(runtime_env or {}),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group),
        }
        self._arguments = [str(Path(entry).absolute()) for entry in sys.path], folder
        self.actor: Any = None
        self.n_told = 0
        self.arrival: Any = None
        """The answer that is awaited from an actor that has yet to start."""
        self.failure: str | None = None
        """Why the last one did not start."""

    def renew(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)  # One that is only unavailable may come back, and would keep the resources.
        self.actor = ray.remote(Relay).options(**self._options).remote(*self._arguments)
        self.arrival, self.n_told = self.actor.ping.remote(), 0

    def tell(self, method: str, *args: Any) -> None:
        self.actor.tell.remote(self.n_told, method, *args)
        self.n_told += 1

    def greet(self) -> None:
        try:
            ray.get(self.arrival)
        except RayError as error:
            self.failure = str(error)
            self.renew()
        else:
            self.arrival = self.failure = None

    def is_promising(self) -> bool:
        return self.failure is None and ray.util.placement_group_table(self.group)["state"] == "CREATED"


def _at_usual_priority(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """At Ray's own niceness of 15, a worker on a busy node would miss its timeouts."""
    return {**runtime_env, "env_vars": {"RAY_worker_niceness": "0", **runtime_env.get("env_vars", {})}}


class _ShippedFiles:
    """The user's code, and the side files for a node that lacks it. They are read again only if there is new code."""

    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._shipment: Shipment | None = None

    def for_order(self, order: Order) -> Shipment:
        sources = self._snapshot.for_order(order)
        if self._shipment is None or self._shipment.sources is not sources:
            self._shipment = Shipment(sources, side_files.with_data(self._snapshot.by_path))
        return self._shipment


class RayWorker:
    def __init__(self, placement: _Placement, shipped: _ShippedFiles) -> None:
        self._placement, self._actor, self._shipped = placement, placement.actor, shipped
        self._sent: Shipment | None = None

    def send(self, order: Order) -> None:
        sent, self._sent = self._sent, self._shipped.for_order(order)
        self._placement.tell("_send", order, None if self._sent is sent else self._sent)

    async def receive(self) -> list[RawResult]:
        try:
            results = await self._actor.listen.remote(self._placement.n_told)
        except RayTaskError as error:
            raise RunError(f"A Ray actor cannot run its worker: {error.cause}") from error
        except RayError as error:
            self._placement.renew()
            raise Lost(str(error)) from None
        if isinstance(results, Died):
            raise results
        return results

    def stop(self, grace: float = 0) -> None:
        """The actor stays for the next worker."""
        if self._actor is self._placement.actor and ray.is_initialized():
            self._placement.tell("_stop", grace)


class RayBackend:
    def __init__(self, n_workers: int, settings: WorkerSettings) -> None:
        self._resources = {"CPU": settings.cpus_per_worker or 1, "GPU": settings.gpus_per_worker or 0}
        self._shipped = _ShippedFiles()
        self._placements: list[_Placement] = []
        self._patient_until: float | None = None
        with contextlib.ExitStack() as closing:
            connection = closing.enter_context(cluster.connected(settings.address, settings.runtime_env))
            closing.callback(self._vacate)
            self._take_placements(n_workers, settings.runtime_env, connection)
            self._closing = closing.pop_all()

    def worker(self, number: int) -> RayWorker:
        return RayWorker(self._placements[number], self._shipped)

    def present(self) -> list[int]:
        if not ray.is_initialized():
            raise RunError("Ray was shut down while its workers were in use.")
        if present := self._arrived(0):
            self._patient_until = None
        elif self._patient_until is None or any(placement.is_promising() for placement in self._placements):
            self._patient_until = time.monotonic() + _PATIENCE
        elif time.monotonic() > self._patient_until:
            self._patient_until = None
            cause = next((placement.failure for placement in self._placements if placement.failure), None)
            raise RunError(f"Every Ray worker is lost, and no new one has started. {cause or self._lack(1)}")
        return present

    def close(self) -> None:
        self._closing.close()

    def _take_placements(self, count: int, runtime_env: dict[str, Any] | None, connection: cluster.Connection) -> None:
        if connection.address == cluster.LOCAL:  # It will not grow, so there is nothing to wait for.
            total = ray.cluster_resources()
            if any(count * amount > total.get(name, 0) + 1e-6 for name, amount in self._resources.items()):
                raise UsageError(self._lack(count))
        has_folder = "working_dir" in (runtime_env or {}) or "working_dir" in ray.get_runtime_context().runtime_env
        own_env = None if runtime_env == connection.runtime_env else runtime_env
        try:
            for _ in range(count):
                self._placements.append(_Placement(self._resources, own_env, None if has_folder else Path.cwd()))
                self._placements[-1].renew()
        except (TypeError, ValueError) as error:
            raise UsageError(f"Ray refuses the workers' settings: {error}") from None
        deadline = time.monotonic() + _PATIENCE
        while len(self._arrived(0.2)) < count:
            if failure := next((placement.failure for placement in self._placements if placement.failure), None):
                raise UsageError(f"A Ray worker cannot start. Each node needs rl4text, and runtime_env. {failure}")
            if time.monotonic() > deadline and not all(placement.is_promising() for placement in self._placements):
                raise UsageError(self._lack(count))

    def _arrived(self, seconds: float) -> list[int]:
        if awaited := {placement.arrival: placement for placement in self._placements if placement.arrival is not None}:
            for arrival in ray.wait(list(awaited), num_returns=len(awaited), timeout=seconds)[0]:
                awaited[arrival].greet()
        return [number for number, placement in enumerate(self._placements) if placement.arrival is None]

    def _lack(self, count: int) -> str:
        total = ray.cluster_resources()
        each = " and ".join(f"{amount:g} {name}" for name, amount in self._resources.items() if amount)
        has = " and ".join(f"{total.get(name, 0):g} {name}" for name in self._resources)
        return (
            f"The Ray cluster has no room for {count} worker(s) of {each}. It has {has} in total, busy or free. "
            "Lower n_workers, cpus_per_worker or gpus_per_worker, or add nodes."
        )

    def _vacate(self) -> None:
        if not ray.is_initialized():  # Any call would start it again.
            return
        farewells = [
            placement.actor.tell.remote(placement.n_told, "_close")
            for placement in self._placements
            if placement.actor and placement.arrival is None
        ]
        ray.wait(farewells, num_returns=len(farewells), timeout=_CLOSING)
        for placement in self._placements:
            ray.util.remove_placement_group(placement.group)  # This ends its actor too.
