"""The operations. Each keeps its shape rule, forward pass and backward pass together."""
