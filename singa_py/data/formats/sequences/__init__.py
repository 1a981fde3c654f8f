"""Sequences of ids or of vectors, from the lists in JSON Lines or Parquet files."""
