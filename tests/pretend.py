"""Runs a test's function where there is a second torch device, that of `pretend_gpu`."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(function, *arguments):
    """Calls a module's function in a process of its own, as the device changes torch for good.

    Only there may it import `pretend_gpu`. Its arguments and its result travel as JSON.
    """
    code = (
        "import json, sys, tests.conftest, tests.pretend_gpu\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        "print('\\n' + json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    done = subprocess.run([sys.executable, "-c", code, json.dumps(arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
