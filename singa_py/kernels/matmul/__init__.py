"""Subproduct products, dense and sparse."""
