"""A shard: part of the parameters, with its updater state."""
