import os
from pathlib import Path

import pytest
from hypothesis import settings

from rl4text.errors import UsageError
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.sandbox import bubblewrap
from tests import tiny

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
    """Public data and BLEURT-format checkpoints, which lie beside the project and not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def vllm_serve():
    """A real `vllm serve` for a CPU."""
    program = Path(os.environ.get("RL4TEXT_VLLM") or Path(__file__).parents[1] / ".venv-vllm", "serve")
    if not program.is_file():
        why = f"{program} is missing. `make vllm` builds it with ../shared/tools/vllm-on-cpu, or set RL4TEXT_VLLM."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return program


@pytest.fixture(scope="session")
def bwrap():
    try:
        bubblewrap.command()
    except UsageError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny GPT-2 with its tokenizer, to load by name."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
