"""The pass for one new token a row, over a KV cache."""
