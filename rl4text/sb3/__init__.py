"""Thin adapters that present rl4text as Stable-Baselines3 algorithms, policies and vector environments."""
