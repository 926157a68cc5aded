"""From token ids to token ids and their log-probabilities."""
