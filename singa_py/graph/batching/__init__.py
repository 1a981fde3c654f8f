"""Automatic batching: running similar nodes of a dynamic graph as one call."""
