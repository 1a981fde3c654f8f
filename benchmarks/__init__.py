"""Measurements of speed, scaling and fault tolerance."""
