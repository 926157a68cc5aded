"""Shortcuts for decoding on a CPU."""
