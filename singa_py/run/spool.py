"""Floats that are collected on disk, so that a large state is never in memory twice."""

import weakref
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from singa_py.mapped import map_file
from singa_py.run.durable import failure_stops_run


class Spool:
    """A nameless file in `directory`, which lasts until the last view of its `values` is gone."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with failure_stops_run("write in", directory):
            self._file = TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, floats: np.ndarray) -> None:
        rest = floats.reshape(-1).view(np.uint8).data
        with failure_stops_run("write in", self._directory):
            while rest:
                rest = rest[self._file.write(rest) :]

    def values(self) -> np.ndarray:
        """All that was appended, flat and read-only."""
        with failure_stops_run("read in", self._directory):
            return np.frombuffer(map_file(self._file), np.float32)
