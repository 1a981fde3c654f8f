"""Philox, and the draws made from it."""
