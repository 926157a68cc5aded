"""The three APIs. Each module translates to and from `common.py`, with `read`, `write`, `events` and `error`."""
