"""Calls the user's module, and captures its graph."""
