"""The fast paths on a CUDA device."""
