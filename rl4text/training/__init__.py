"""The one loop, and what it is made of: tasks, episodes, the update, metrics and checkpoints."""
