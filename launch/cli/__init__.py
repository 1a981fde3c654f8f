"""The `singa-py` command line."""
