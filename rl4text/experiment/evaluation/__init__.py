"""How well the policy does on held-out data."""
