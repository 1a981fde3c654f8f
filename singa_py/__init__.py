"""Data-parallel training on CPUs that gives the same bits on any layout.

The library is in `singa_py.graph`, `singa_py.nn`, `singa_py.tensor` and `singa_py.random`.
"""

from singa_py.errors import JobError, RunError
from singa_py.launch.api import load, train

__all__ = ["JobError", "RunError", "load", "train"]
