"""Shortcuts for decoding and training on a CPU."""
