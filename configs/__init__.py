"""Job files that run as they are, with their data."""
