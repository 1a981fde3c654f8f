"""Ops that move, pick or reduce elements."""
