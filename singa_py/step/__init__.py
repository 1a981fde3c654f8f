"""One training step, written once for workers, servers and every layout."""
