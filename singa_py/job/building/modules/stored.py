"""An imported module in one file: its program, its initial tensors, and where it came from."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from singa_py.halves import is_half, widened
from singa_py.job.spec.schema import Job
from singa_py.pytorch.program import ModuleProgram, decode, encode
from singa_py.run import digest, durable, tensors
from singa_py.run.files import Malformed, checksum_of

Tensors = dict[str, np.ndarray]
_PROGRAM, _TENSOR = "program", "tensors/"


class Provenance(msgspec.Struct, frozen=True):
    name: str
    """As "net.py:Net", or the name of an object that came from Python."""
    options: str
    """As `options_of` gives them."""
    seed: int | None
    """None unless the job built the module, and so drew its initial values."""
    files: dict[str, str] = {}
    """The `text_digest` of each of the user's files, by its path from the module's folder."""
    fingerprints: dict[str, str] = {}
    """Those of the code, for the job's record."""


def options_of(job: Job) -> str:
    return json.dumps(job.model.options, sort_keys=True, default=str)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class StoredModule(NamedTuple):
    program: ModuleProgram
    tensors: Tensors
    """By the names in `program.tensors`, with PyTorch's shapes."""
    provenance: Provenance

    def write(self, path: Path) -> None:
        content = {f"{_TENSOR}{name}": tensor for name, tensor in self.tensors.items()}
        content[_PROGRAM] = np.frombuffer(encode(self.program), np.uint8)
        provenance = msgspec.json.encode(self.provenance).decode()
        metadata = {
            "provenance": provenance,
            "checksum": checksum_of([provenance, digest(content)]),
        }
        with durable.failure_stops_run("write", path), path.open("wb") as file:
            file.writelines(tensors.encode(content, metadata))

    @classmethod
    def read(cls, job: Job, path: Path | None = None) -> "StoredModule":
        """From `path`, or else the file that the job names."""
        path = path or Path(job.model.torch or "")
        try:
            content, metadata = tensors.load(path)
            provenance = metadata.get("provenance", "")
            if metadata.get("checksum") != checksum_of([provenance, digest(content)]):
                raise Malformed("its checksum does not match its content")
            program = decode(content.pop(_PROGRAM).tobytes())
        except (OSError, Malformed, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            problem = f"cannot use {path}: {cause}. Restore it, or repeat what began the run."
            raise job.origin.error("model.torch", problem) from None
        values = {name.removeprefix(_TENSOR): tensor for name, tensor in content.items()}
        return cls(program, values, msgspec.json.decode(provenance, type=Provenance))

    @property
    def fingerprints(self) -> dict[str, str]:
        """These cover all but the initial values, which `model.init_from` may replace."""
        computed = [text_digest(encode(self.program).decode()), digest(self._undeclared)]
        return self.provenance.fingerprints | {"module": checksum_of(computed)}

    @property
    def _undeclared(self) -> Tensors:
        specs = self.program.tensors
        return {name: x for name, x in self.tensors.items() if not specs[name].is_declared}

    @property
    def initial(self) -> Tensors:
        """The declared tensors. A declaration has at least one axis."""
        specs = self.program.tensors
        return {
            name: np.atleast_1d(x) for name, x in self.tensors.items() if specs[name].is_declared
        }

    def declared_part(self, job: Job, state: Tensors) -> Tensors:
        """The part of a state dict that can replace `initial`. The import has taken the rest."""
        state = dict(state)
        for main, spec in self.program.tensors.items():
            for name in filter(state.__contains__, spec.names):
                if spec.is_declared:
                    state[name] = np.atleast_1d(state[name])
                    continue
                given, own = state.pop(name), self.tensors[main]
                if spec.kind == "constant" and not _are_equal(given, own):
                    raise job.origin.error(
                        "model.init_from",
                        f"its buffer {name!r} is not the one that the module was imported with. "
                        "Give one of the same shape, and name the module's code in model.torch.",
                    )
        return state

    def state_dict(self, trained: Tensors, steps: int) -> Tensors:
        """What the module's own `state_dict` would give after these steps."""
        state: Tensors = {}
        for main, spec in self.program.tensors.items():
            tensor = trained[main].reshape(spec.shape) if spec.is_declared else self.tensors[main]
            if spec.kind == "counter":
                tensor = np.asarray(tensor + steps * spec.per_step, tensor.dtype)
            state |= dict.fromkeys(spec.names, tensor)
        return state


def as_numbers(tensor: np.ndarray) -> np.ndarray:
    """NumPy cannot compute with bfloat16, so floats of 16 bits are widened."""
    return np.array(widened(tensor) if is_half(tensor) else tensor)


def _are_equal(given: np.ndarray, own: np.ndarray) -> bool:
    values = as_numbers(given).astype(own.dtype)
    return values.shape == own.shape and values.tobytes() == own.tobytes()
