"""Writes a function that was defined in a notebook or a script as a Python file of its own."""
