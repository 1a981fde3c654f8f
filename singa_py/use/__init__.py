"""A finished run in use: predictions, metrics and samples. `singa_py.load` is the way in."""

from singa_py.use.run import Predictions, Run

__all__ = ["Predictions", "Run"]
