"""Environment variables: `${env:NAME}`, which keeps a secret out of configs, run folders and pickles; and our own."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rl4text.errors import UsageError

VARIABLE = re.compile(r"\$\{env:(\w+)\}")

LOCAL_RANK = "RL4TEXT_LOCAL_RANK"
"""Under torchrun, whose own variables a rank keeps from its workers."""


def own_gpu(count: int) -> int | None:
    """Which of the machine's GPUs is this rank's, if the process is a rank or a worker of one."""
    return int(os.environ[LOCAL_RANK]) % count if LOCAL_RANK in os.environ else None


def expand(value: Any) -> Any:
    """`value` with each `${env:NAME}` in its strings, at any depth of lists and dicts, read from the environment."""
    if isinstance(value, str):
        return VARIABLE.sub(_read, value)
    if type(value) is dict:
        return {key: expand(item) for key, item in value.items()}
    if type(value) is list:
        return [expand(item) for item in value]
    return value


def without_literal_secrets(args: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that are fit to be saved: a `token` or `api_key` stays only as `${env:NAME}`."""
    return {
        key: value
        for key, value in args.items()
        if key not in ("token", "api_key") or not isinstance(value, str) or VARIABLE.search(value)
    }


def _read(variable: re.Match[str]) -> str:
    if variable[1] not in os.environ:
        raise UsageError(f"{variable[0]} needs the environment variable {variable[1]}, which is not set.")
    return os.environ[variable[1]]
