"""Pretrained models as model functions: their families, weights, heads and tasks."""
