"""Hugging Face models: loading, sampling and log-probabilities. `settings`, `folders` and `tokenizer` need no torch."""
