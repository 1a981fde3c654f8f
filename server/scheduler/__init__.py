"""Which worker computes which grains, and when a task counts as late or lost."""
