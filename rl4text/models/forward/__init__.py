"""The pass over whole sequences, and its shortcuts."""
