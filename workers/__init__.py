"""The worker: grains in, partial sums out."""
