"""A job's frozen tensors, which a machine holds once and which no message or checkpoint carries."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singa_py.data.shared import shared
from singa_py.halves import widened
from singa_py.job.building.initial import Tensors, drawn_values
from singa_py.job.spec.schema import Job
from singa_py.mapped import chunks, mapping_of
from singa_py.nn.declarations import Declarations
from singa_py.run import digest
from singa_py.run.files import FROZEN, JOB, Malformed
from singa_py.run.frozen import FrozenCopy, FrozenDigest, InitFrom, read_copy
from singa_py.run.tensors import require_unchanged

_DRAWN_AT_A_TIME = 1 << 20


class FrozenTensors:
    """Those in a large file of `model.init_from` stay there. The others lie in the data cache."""

    def __init__(
        self, seed: int, declared: Declarations, initial: Tensors, init_from: InitFrom | None
    ) -> None:
        """`init_from` is None for a pretrained model, which a run names and does not copy."""
        self._seed, self._init_from = seed, init_from
        self._in_files: Tensors = {}
        self._given, self._others = initial, Declarations()
        for name, tensor in declared.of_kind("frozen").items():
            if name in initial and _can_stay(initial[name]):
                self._in_files[name] = initial[name]
            else:
                self._others[name] = tensor
        # A file may hold hundreds of tensors, and one of them is enough to watch it by.
        self._watched = {id(mapping_of(x)): x for x in self._in_files.values()}.values()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._in_files.values()) + 4 * self._others.size("frozen")

    @functools.cached_property
    def tensors(self) -> Tensors:
        """Read-only, and float32, float16 or bfloat16. A server that never asks draws nothing."""
        flat = shared((self._others.size("frozen"),), np.float32, self._pieces)
        flat.flags.writeable = False
        return self._in_files | self._others.views(flat, "frozen")

    @functools.cached_property
    def digest(self) -> FrozenDigest | None:
        """None if no tensor is frozen."""
        return FrozenDigest.of(self.tensors) if self.tensors else None

    def copy_for_run(self) -> FrozenCopy | None:
        if self._init_from is None or self.digest is None:
            return None
        return FrozenCopy(self.tensors, self.digest, self._init_from)

    def require_unchanged(self) -> None:
        for tensor in self._watched:
            require_unchanged(tensor)

    def _pieces(self) -> Iterator[np.ndarray]:
        for name, tensor in self._others.items():
            if name in self._given:
                yield from map(widened, chunks(self._given[name].reshape(-1)))
                require_unchanged(self._given[name])
                continue
            values = drawn_values(self._seed, name, tensor)
            for start in range(0, tensor.size, _DRAWN_AT_A_TIME):
                yield values(start, min(tensor.size, start + _DRAWN_AT_A_TIME))


def _can_stay(tensor: np.ndarray) -> bool:
    """Kernels need each value at a multiple of its size, which safetensors does not promise."""
    is_aligned = tensor.ctypes.data % tensor.itemsize == 0
    return not tensor.flags.writeable and tensor.flags.c_contiguous and is_aligned


def init_from_of(job: Job, declared: Declarations, initial: Tensors) -> InitFrom:
    trained = [name for name in initial if declared[name].kind != "frozen"]
    return InitFrom(_file_names(job), digest(initial) if initial else None, trained)


def _file_names(job: Job) -> list[str]:
    return [ascii(Path(path).name) for path in job.model.initial_paths]


class StandIn(NamedTuple):
    """A run whose copy of the frozen tensors replaces files of `model.init_from` that are gone."""

    folder: Path
    copy: FrozenCopy
    gone: str

    def fits(self, declared: Declarations) -> bool:
        """A checkpoint replaces the other initial values, but for a sparse table's unused rows."""
        shapes = {name: tensor.shape for name, tensor in declared.of_kind("frozen").items()}
        is_same = shapes == {name: tensor.shape for name, tensor in self.copy.tensors.items()}
        return is_same and not declared.of_kind("sparse").keys() & self.copy.init_from.trained


def find_stand_in(job: Job, run: Path | None) -> StandIn | None:
    """`run` is the folder that the job would resume. A run's own job.toml names its folder too."""
    if job.train.branch_from:  # its parent's copy has the frozen tensors
        return None
    gone = next((path for path in job.model.initial_paths if not os.path.exists(path)), None)
    stored = Path(job.origin.file)
    own = stored.parent if stored.name == JOB and job.fingerprints else None
    for folder in (own, run):
        if gone and folder and os.path.exists(folder / FROZEN):
            try:
                copy = read_copy(folder / FROZEN)
            except (Malformed, OSError) as error:
                problem = f"{gone} is gone, and the run's copy cannot be used: {error}."
                raise job.origin.error("model.init_from", f"{problem} Restore either.") from None
            if copy.init_from.files == _file_names(job):
                return StandIn(folder, copy, gone)
    return None
