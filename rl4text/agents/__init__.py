"""What plays an episode: it asks the sampler for turns, and returns a trace of them."""
