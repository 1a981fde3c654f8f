"""Moving the run's state between the shards and checkpoints."""
