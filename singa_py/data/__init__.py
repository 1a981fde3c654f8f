"""Readers that turn files into examples, fitted preprocessing, and each step's batch."""
