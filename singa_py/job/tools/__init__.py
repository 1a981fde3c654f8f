"""Commands that write job files, data and the job reference."""
