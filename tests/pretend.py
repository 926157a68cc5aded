"""A second torch device, "pretend", which keeps CUDA's rules and counts the waits for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = Path(os.environ.get("RL4TEXT_SHARED", ROOT.parent / "shared")) / "tools"


def run(function, *arguments):
    """A module's function, in a process of its own, as the device changes torch for good.

    There it may `import pretend_gpu`. Its arguments and its result travel as JSON.
    """
    if not (TOOLS / "pretend_gpu.py").is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{TOOLS / 'pretend_gpu.py'} is missing")
    code = (
        f"import json, sys; sys.path.append({str(TOOLS)!r}); import tests.conftest, pretend_gpu\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        "print('\\n' + json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    done = subprocess.run([sys.executable, "-c", code, json.dumps(arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
