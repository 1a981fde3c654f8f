"""The same jobs in PyTorch and JAX."""
