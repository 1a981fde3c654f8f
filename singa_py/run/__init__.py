"""The run folder: checkpoints, metrics, results and digests. Plain data goes in and comes out."""

from singa_py.run.checkpoints import Checkpoint
from singa_py.run.folder import RunFolder
from singa_py.run.tensors import digest, read_tensors

__all__ = ["Checkpoint", "RunFolder", "digest", "read_tensors"]
