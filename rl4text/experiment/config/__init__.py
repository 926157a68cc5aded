"""From a YAML file, overrides and Python objects to a checked config."""
