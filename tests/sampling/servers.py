"""A real vLLM server, and a proxy in front of it that makes faults."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from tests import tiny
from tests.processes import descendants, wait_until

CONTEXT = 256


def llama(seed=0, **overrides):
    """vLLM's attention on a CPU needs heads of 32."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": 0.0}
    return tiny.model("llama", seed, **sizes | overrides)


def save(net, folder):
    net.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


class Vllm:
    def __init__(self, url, model):
        self.url, self.model = url, model

    def ask(self, route, body=None):
        return httpx2.request("GET" if body is None else "POST", self.url + route, json=body, timeout=60)

    def adapters(self):
        return [card["id"] for card in self.ask("/v1/models").json()["data"][1:]]

    def load(self, folder, label="default"):
        self.ask("/update_weight_version", {"new_version": label}).raise_for_status()
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        self.ask("/collective_rpc", reload).raise_for_status()
        self.ask("/reset_prefix_cache", {}).raise_for_status()

    def forget(self):
        """Leaves it as a restart does, which would take a minute."""
        self.load(self.model)
        for name in self.adapters():
            self.ask("/v1/unload_lora_adapter", {"lora_name": name})


@contextlib.contextmanager
def serving(program, model, log):
    def is_up():
        time.sleep(0.5)  # Asking without a pause would take a core from it.
        assert process.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(httpx2.TransportError):
            return server.ask("/health").is_success

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--port {port} --dtype float32 --max-model-len {CONTEXT} --enable-lora --max-lora-rank 8".split()
    server, command = Vllm(f"http://127.0.0.1:{port}", model), [program, model, *flags]
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        try:
            wait_until(is_up, 540)
            yield server
        finally:
            for pid in [*descendants(process.pid), process.pid] if process.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


DROP = object()


class Proxy(ThreadingHTTPServer):
    """`fault(route, body, forward)` gives a status and a JSON answer, `DROP`, or None to pass the request on."""

    request_queue_size = 256
    api_key = None
    """As with `vllm serve --api-key`, it guards only the routes under /v1."""

    def __init__(self, server, fault):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault, self.seen = server, fault, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = httpx2.Client(base_url=server.url, timeout=60)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.client.close()

    @property
    def samples(self):
        return [body for _, body in self.seen if is_sample(body)]


def is_sample(body):
    return "seed" in (body or {})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        def forward():
            key = self.server.api_key
            if key and self.path.startswith("/v1") and self.headers["authorization"] != f"Bearer {key}":
                return 401, {"error": "Unauthorized"}
            response = self.server.client.request(self.command, self.path, json=body)
            return response.status_code, response.json() if response.text.startswith("{") else response.text

        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        self.server.seen.append((self.path, body))
        if (answer := self.server.fault(self.path, body, forward) or forward()) is DROP:
            return
        with contextlib.suppress(ConnectionError):
            self.send_response(answer[0])
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
