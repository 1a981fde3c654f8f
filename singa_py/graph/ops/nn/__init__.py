"""The ops of layers and losses."""
