"""What the caller of `singa_py.train` sees of a run: its metrics, progress and report."""
