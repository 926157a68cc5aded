"""What computes tokens for the built-in sampler."""
