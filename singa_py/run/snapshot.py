"""A copy of a model outside its run folder, for other jobs to start from."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from singa_py.run import durable
from singa_py.run.tensors import FORMAT_KEY, encode, read_metadata


def write_snapshot(path: Path, tensors: Mapping[str, np.ndarray]) -> str:
    """Returns a line for the user. A file that another program wrote there is kept."""
    said = f"wrote {path}"
    with durable.failure_stops_run("write", path):
        durable.make_directory(path.parent)
        if path.exists() and FORMAT_KEY not in read_metadata(path):
            said += f", and kept the file that was there as {durable.set_aside(path, 'old').name}"
        durable.replace(path, *encode(tensors))
    return said
