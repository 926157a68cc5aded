"""rl4text as Stable-Baselines3 knows it: thin adapters for its algorithms, policies and vector environments."""
