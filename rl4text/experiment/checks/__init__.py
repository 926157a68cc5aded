"""What is checked and worked out before any weights load, and the dry run."""
