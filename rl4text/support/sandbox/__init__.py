"""Runs code that a model wrote, apart from the user's files and network, and within limits."""

from rl4text.support.sandbox.run import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
