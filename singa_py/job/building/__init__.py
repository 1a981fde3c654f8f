"""From a job and its examples to a `Training`."""
