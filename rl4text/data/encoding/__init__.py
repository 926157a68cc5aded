"""Samples as token ids, within the length limits."""
