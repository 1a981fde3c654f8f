"""The run's one copy of its frozen tensors, and the digest that stands for them in a checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from singa_py.run import tensors
from singa_py.run.files import Malformed


class FrozenDigest(msgspec.Struct, frozen=True):
    names: list[str]
    digest: str

    @classmethod
    def of(cls, frozen: Mapping[str, np.ndarray]) -> "FrozenDigest":
        return cls(sorted(frozen), tensors.digest(frozen))


class InitFrom(msgspec.Struct, frozen=True):
    """What the run had from `model.init_from`, so that it can resume when those files are gone."""

    files: list[str]
    """Without their folders."""
    fingerprint: str | None
    trained: list[str]
    """The tensors that they gave and that are not frozen."""


class FrozenCopy(NamedTuple):
    tensors: dict[str, np.ndarray]
    digest: FrozenDigest
    init_from: InitFrom

    def encode(self) -> Iterator[bytes | memoryview]:
        init_from = msgspec.json.encode(self.init_from).decode()
        metadata = {"digest": self.digest.digest, "init_from": init_from}
        return tensors.encode(self.tensors, metadata, keep_halves=True)


def read_copy(path: Path) -> FrozenCopy:
    """Raises Malformed if the file is missing or damaged."""
    try:
        values, metadata = tensors.load(path)
        init_from = msgspec.json.decode(metadata.get("init_from", ""), type=InitFrom)
    except FileNotFoundError:
        raise Malformed(f"{path} is missing") from None
    except (Malformed, msgspec.DecodeError) as error:
        raise Malformed(f"{path} is damaged: {error}") from None
    if (found := FrozenDigest.of(values)).digest != metadata.get("digest"):
        raise Malformed(f"{path} is damaged: its tensors do not have the digest that it states")
    return FrozenCopy(values, found, init_from)
