"""What every package needs, and which knows nothing of training: settings, files, imports and users' code."""
