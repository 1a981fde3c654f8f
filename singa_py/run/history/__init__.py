"""A run's checkpoints in further use: lengthening it, branching from it, and reading it midway."""
