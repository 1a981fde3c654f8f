"""Automatic batching: running like nodes of a dynamic graph as one call."""
