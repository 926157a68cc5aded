"""One server, and the proof of which weights it has.

vLLM keeps a `weight_version`, a text that a restart resets. Whoever loads weights first sets it to a label that has
never been used. So where a server has the same label before a request and after the answer, it had those weights
throughout.
"""

import asyncio
import contextlib
import logging
import uuid
from typing import Any, NamedTuple

from rl4text.errors import RunError, UsageError, printable
from rl4text.sampling.vllm import checks
from rl4text.sampling.vllm.checks import Expected, Served, Unfit
from rl4text.sampling.vllm.client import API_KEY, Client, Failed, Rejected, Unavailable
from rl4text.sampling.vllm.weights import Weights

logger = logging.getLogger("rl4text")

_AS_STARTED = "default"
_TRIES = 3
_VARIABLES = {"/collective_rpc": "VLLM_SERVER_DEV_MODE", "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING"}


class Label(NamedTuple):
    stamp: str = ""
    sender: str = ""
    """Which rank's `Server`."""
    load: str = ""
    """Also the adapter's name, and the salt that keeps other weights' entries of the prefix cache apart."""
    kind: str = ""
    """`adapter` while the server has the base that it started with, and otherwise `whole`."""
    state: str = ""
    """`loading` or `ready`."""

    @classmethod
    def parse(cls, text: str) -> "Label":
        parts = text.split(":")
        return cls(*parts) if len(parts) == len(cls._fields) else cls(text)


class Server:
    """Its methods run on the event loop."""

    def __init__(self, client: Client, expected: Expected, run: str) -> None:
        self.client, self.expected, self.run = client, expected, run
        self.loading = asyncio.Lock()
        self.is_interrupted = False
        """While true, a request that the server aborts is answered with the tokens that it has so far."""
        self._version = 0
        self._sender = uuid.uuid4().hex[:8]
        self._served: Served | None = None
        self._label = self._unloaded = Label()
        self._failures = self._takeovers = 0
        self._reading: asyncio.Task[Label] | None = None
        self._next_reading: asyncio.Task[Label] | None = None

    @property
    def how_to_start(self) -> str:
        return f"Start it with:\n{self.expected.command.at(self.client.url)}"

    async def provide(self, weights: Weights) -> None:
        """Returns once it has these weights, and sends them if it lacks them."""
        try:
            found = await self._read_label()
            if self._served is None or not found.stamp.startswith(self.run):
                self._served = await checks.inspect(self.client, self.expected)
                found = await self._read_label()
            while found.stamp == weights.stamp and found.state == "loading" and found.sender != self._sender:
                await asyncio.sleep(0.2)  # Another rank is at it.
                found = await self._read_label()
            if found.stamp != weights.stamp or found.state != "ready" or found == self._unloaded:
                self._note_loss(weights, found)
                async with self.loading:
                    found = await self._send(weights, found, self._served)
            self._label, self._version, self._failures = found, weights.version, 0
        except (Unfit, Rejected, LookupError, TypeError) as error:
            if isinstance(error, Rejected) and error.status == 401:
                raise UsageError(f"The vLLM server at {self.client.url} needs its API key. Set {API_KEY}.") from None
            problem = str(error) if isinstance(error, Unfit) else f"does not answer as vLLM 0.32 does: {error!r}."
            message = f"The vLLM server at {self.client.url} {problem} {self.how_to_start}"
            raise UsageError(printable(message)) from None

    async def complete(self, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Returns the answer's choice, with the `version` of the weights that wrote it."""
        label, version = self._label, self._version
        try:
            choice = (await self.client.ask_once("/v1/completions", body | self._address(label), seconds))["choices"][0]
        except (LookupError, TypeError):
            raise Unavailable("its answer had no completion") from None
        except Rejected as error:
            await self._confirm(label)
            if error.status != 404:
                raise RunError(f"The vLLM server at {self.client.url} refused a request: {error}") from None
            self._unloaded = label
            raise Unavailable("its adapter was unloaded") from None
        await self._confirm(label)
        is_whole = choice["finish_reason"] in ("stop", "length") and choice["token_ids"]
        if not is_whole and not (choice["finish_reason"] == "abort" and self.is_interrupted):
            raise Unavailable(f"a request ended with {choice['finish_reason']!r}")
        return choice | {"version": version}

    async def abort_requests(self) -> None:
        with contextlib.suppress(Unavailable, Rejected):  # Its requests then fail by themselves, and are sent again.
            await self.client.ask_once("/abort_requests", {}, 2)

    async def close(self) -> None:
        for task in filter(None, (self._reading, self._next_reading)):
            task.cancel()
        if self._label.kind == "adapter":
            with contextlib.suppress(Unavailable, Rejected):
                await self.client.ask_once("/v1/unload_lora_adapter", {"lora_name": self._label.load}, 2)
        await self.client.close()

    def _address(self, label: Label) -> dict[str, str]:
        assert self._served is not None
        return {"model": label.load if label.kind == "adapter" else self._served.name, "cache_salt": label.load}

    def _note_loss(self, weights: Weights, found: Label) -> None:
        is_foreign = found.stamp != _AS_STARTED and not found.stamp.startswith(self.run)
        if self._label.stamp != weights.stamp:
            self._takeovers = 0
        elif found.stamp != weights.stamp:
            self._takeovers += is_foreign
            if self._takeovers == _TRIES:
                raise RunError(f"Another run is using the vLLM server at {self.client.url}. Give each run its own.")
            cause = "was used by another run" if is_foreign else "has restarted"
            logger.warning("The vLLM server at %s %s, and gets the weights again.", self.client.url, cause)

    async def _send(self, weights: Weights, found: Label, served: Served) -> Label:
        label = Label(weights.stamp, self._sender, f"{weights.stamp}-{uuid.uuid4().hex[:8]}", "whole", "loading")
        as_adapter = self.expected.command.lora_rank is not None
        if not as_adapter or (found.stamp != _AS_STARTED and found.kind != "adapter"):
            if as_adapter and self.expected.command.args.get("revision"):
                raise Unfit("has an earlier run's weights, and cannot load model.args.revision again. Restart it.")
            await self._write_label(label)
            await self._load_whole(served.root if as_adapter else str(weights.folder))
        if as_adapter:
            await self._write_label(label := label._replace(kind="adapter"))
            await self._load_adapter(label.load, weights)
        try:
            gap = await checks.compare(self.client, self._address(label), weights, served.tolerance)
        except (Unfit, Rejected):
            await self._confirm(label)  # Or a restart, or another run, is to blame.
            raise
        await self._confirm(label)
        logger.debug("At step %d, %s differs from the policy by %.3g a token.", weights.version, self.client.url, gap)
        await self._write_label(label := label._replace(state="ready"))
        return label

    async def _load_whole(self, path: str) -> None:
        await self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, path)
        await self.client.ask("/reset_prefix_cache", {})

    async def _load_adapter(self, name: str, weights: Weights) -> None:
        for card in (await self.client.ask("/v1/models"))["data"]:
            if card["id"].startswith(self.run) and not card["id"].startswith(f"{weights.stamp}-"):
                with contextlib.suppress(Rejected):  # Another rank was quicker.
                    await self.client.ask("/v1/unload_lora_adapter", {"lora_name": card["id"]})
        path = str(weights.folder)
        await self._load("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, path)

    async def _load(self, route: str, body: dict[str, Any], path: str) -> None:
        try:
            await self.client.ask_once(route, body, self.client.max_wait)
        except (Failed, Rejected) as error:
            if isinstance(error, Rejected) and error.lacks_route:
                raise Unfit(f"lacks {_VARIABLES[route]}=1.") from None
            self._failures += 1
            if self._failures < _TRIES:  # A server that is going down fails in the same way.
                raise Unavailable(str(error)) from None
            raise Unfit(
                f"cannot load {path}: {str(error).rstrip('.')}. Either it does not see that folder, and "
                "sampling.weights_folder must name one that it does, or it has another model."
            ) from None

    async def _confirm(self, label: Label) -> None:
        """Answers that arrive together share one reading, which begins after the last of them."""

        async def read_next() -> Label:
            if self._reading is not None:
                await asyncio.wait([self._reading])
            self._reading, self._next_reading = self._next_reading, None
            return await self._read_label()

        if self._next_reading is None:
            self._next_reading = asyncio.create_task(read_next())
            self._next_reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            is_same = await asyncio.shield(self._next_reading) == label
        except (Unfit, Rejected, LookupError, TypeError):  # `provide` says what is wrong with the server.
            is_same = False
        if not is_same:
            raise Unavailable("its weights were replaced")

    async def _read_label(self) -> Label:
        try:
            return Label.parse(str((await self.client.ask("/weight_info"))["weight_version"]))
        except Rejected as error:
            if error.status == 404:
                raise Unfit("has no routes for new weights. They need VLLM_SERVER_DEV_MODE=1, and vLLM 0.32.") from None
            raise

    async def _write_label(self, label: Label) -> None:
        """A second try at `ready` might reach a server that has restarted since it was compared."""
        ask = self.client.ask_once if label.state == "ready" else self.client.ask
        await ask("/update_weight_version", {"new_version": ":".join(label)})
