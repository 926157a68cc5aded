"""A run from start to end, as hooks on the loop."""
