"""Several ranks under torchrun: how they meet, and how they share a model."""
