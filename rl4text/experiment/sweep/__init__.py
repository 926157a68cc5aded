"""Many runs from one config, over seeds and keys."""
