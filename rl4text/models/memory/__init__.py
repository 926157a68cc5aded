"""How much fits on a device, and what happens when it does not."""
