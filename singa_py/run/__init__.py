"""The run folder: checkpoints, metrics, results and digests. It knows nothing of models."""

from singa_py.run.checkpoints import Checkpoint as Checkpoint
from singa_py.run.folder import RunFolder as RunFolder
from singa_py.run.tensors import digest as digest
from singa_py.run.tensors import read_tensors as read_tensors

__all__: list[str] = []
