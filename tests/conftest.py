import os

import pytest
from hypothesis import settings

from rl4text.errors import UsageError
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.sandbox import bubblewrap
from tests import needs, tiny

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models are quicker so.
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Expected values are the CPU's. `make gpu-check` tests a GPU.
os.environ["TRITON_INTERPRET"] = "1"
keep_tensorflow_out()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not os.environ.get("LOOPBACK_ONLY"):
        why = os.environ.get("NOT_ISOLATED") or "`make test` starts them under tools/loopback-only"
        pytest.skip(f"Ray, torchrun and online clients run only in an isolated network: {why}")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data and BLEURT-format checkpoints, which are not part of the project."""
    how = "It names a folder with gsm8k/, sst2/, e2e/ and bleurt/, as tests/README.md describes."
    return needs.path_in("RL4TEXT_DATA", ".", how)


@pytest.fixture(scope="session")
def vllm_serve():
    """A real `vllm serve` for a CPU."""
    how = "It names a folder whose program `serve` starts vLLM, as tests/README.md describes."
    return needs.path_in("RL4TEXT_VLLM", "serve", how)


@pytest.fixture(scope="session")
def openenv_python():
    return needs.path_in("RL4TEXT_OPENENV", "bin/python", "`make test-slow` makes that environment, and sets it.")


@pytest.fixture(scope="session")
def bwrap():
    try:
        bubblewrap.command()
    except UsageError as error:
        needs.missing(str(error))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny GPT-2 with its tokenizer, to load by name."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
