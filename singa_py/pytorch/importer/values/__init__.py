"""PyTorch's tensors as values of our graph: their layouts, aliases, constants and sums."""
