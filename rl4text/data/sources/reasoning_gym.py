"""reasoning-gym's tasks as rows."""

import dataclasses
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.data.settings import REASONING_GYM, Source
from rl4text.data.sources.rows import Row
from rl4text.errors import UsageError, suggestion
from rl4text.support.imports import require

_DEFAULTS = {"train": {"size": 2000, "seed": 0}, "eval": {"size": 200, "seed": 2**31}}
"""A task draws its problem `i` from `seed + i`, so seeds that are close give the same problems."""


def generate_rows(sources: Sequence[Source], key: str) -> list[list[Row]]:
    """Generates the rows of each source of `data.train` or `data.eval`.

    Some tasks iterate over sets of strings, so a subprocess with a fixed hash seed is needed to give every rank, and a
    resumed run, the same problems.
    """
    if not sources:
        return []
    require("reasoning_gym", "reasoning-gym")
    tasks = [(each.source.removeprefix(REASONING_GYM), _DEFAULTS[key] | (each.args or {})) for each in sources]
    env = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=pickle.dumps(tasks), capture_output=True, env=env, check=False
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"data.{key}: {last_line or f'reasoning-gym ended with the status {done.returncode}.'}")
    return [
        [Row(values, number, f"{source.source}, row ") for number, values in enumerate(rows, 1)]
        for source, rows in zip(sources, pickle.loads(done.stdout), strict=True)
    ]


def open_task(name: str, args: Mapping[str, Any]) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name == "composite":
        raise UsageError("To mix reasoning-gym's tasks, list each as a source with a weight, in place of composite.")
    if name not in DATASETS:
        raise UsageError(f"reasoning-gym has no task {name!r}. {suggestion(name, sorted(DATASETS))}")
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    for key in args.keys() - known:
        raise UsageError(f"{REASONING_GYM}{name} has no argument {key}. {suggestion(key, known)}")
    return create_dataset(name, **args)


def _rows(name: str, args: Mapping[str, Any]) -> list[dict[str, Any]]:
    # Some scorers depend on the task's settings, so each row carries them to the reward.
    settings = {key: value for key, value in args.items() if key not in ("size", "seed")}
    try:
        if type(args["seed"]) is not int:
            raise TypeError("seed should be a whole number")
        return [
            {"prompt": each["question"], "ground_truth": each["answer"], "metadata": each["metadata"], "args": settings}
            for each in open_task(name, args)
        ]
    except UsageError as error:
        sys.exit(str(error))
    except Exception as error:  # Each task checks its settings in its own way.
        sys.exit(f"{REASONING_GYM}{name} cannot make problems with these args: {' '.join(str(error).split())}")


if __name__ == "__main__":
    results, sys.stdout = sys.stdout.buffer, sys.stderr  # Some tasks print.
    results.write(pickle.dumps([_rows(*task) for task in pickle.load(sys.stdin.buffer)]))
