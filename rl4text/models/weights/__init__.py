"""Finding, loading and saving a model's weights."""
