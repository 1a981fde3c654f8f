"""Apache SINGA's stores and checkpoints."""
