"""What the benchmarks share: starting commands, reading runs and printing tables."""
