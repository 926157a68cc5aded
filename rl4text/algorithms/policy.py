"""Zips that stock SB3 saved with rl4text 0.1 name `TextPolicy` by this path."""

from rl4text.sb3.policy import TextPolicy

__all__ = ["TextPolicy"]
