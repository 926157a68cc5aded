"""Finds what some tests need from outside the repository."""

import os
from pathlib import Path

import pytest


def missing(why):
    """Skips the test. In CI it fails instead, as nothing may go untested there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def path_in(variable, name, how_to_get):
    """Returns a path in the folder that an environment variable names. A wrong variable fails the test."""
    folder = os.environ.get(variable)
    if not folder:
        missing(f"{variable} is not set. {how_to_get}")
    path = Path(folder, name).absolute()
    if not path.exists():
        pytest.fail(f"{variable} is set, but {path} is missing. {how_to_get}")
    return path
