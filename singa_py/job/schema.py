"""The tables of a job file. Layers, losses and updaters keep their settings themselves."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert

from singa_py.data.decoding import CodePage
from singa_py.data.tables.fields import ColumnRule, Kind
from singa_py.errors import JobError
from singa_py.nn.layer_list import AnyLayer
from singa_py.nn.layers import Embedding
from singa_py.nn.losses import AnyLoss, Loss, LossName
from singa_py.optim import AnyUpdater
from singa_py.optim.stopping import EarlyStopping

Count = Annotated[int, Meta(ge=1)]
PathText = Annotated[str, Meta(min_length=1)]
Side = Annotated[int, Meta(ge=1, le=2**14)]
Paths = PathText | Annotated[tuple[PathText, ...], Meta(min_length=1)]
Format = Literal["table", "images", "cifar", "libsvm", "npz", "text"]

SPLITS = ("train", "validation", "test")
_MAX_DEFAULT_GRAIN = 32


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ArrayFiles(_Table, frozen=True, kw_only=True):
    x: PathText
    y: PathText
    mask: PathText | None = None


class Data(_Table, frozen=True, kw_only=True):
    root: PathText = "."
    train: Paths | ArrayFiles | None = None
    validation: Paths | ArrayFiles | None = None
    test: Paths | ArrayFiles | None = None
    python: PathText | None = None
    options: dict[str, Any] = {}
    format: Annotated[
        Format | None, Meta(description="How the files are read. All but text are recognised.")
    ] = None
    context: Count | None = None
    target: str | int = -1
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    missing: Annotated[
        tuple[str, ...], Meta(description="Cells of a table that stand for a missing value.")
    ] = ()
    labels: Annotated[
        dict[str, str], Meta(description="Labels to rename, as { written = meant }.")
    ] = {}
    columns: Annotated[
        dict[str, Kind | ColumnRule],
        Meta(description="The kind of a table's column, by its name, in place of the inferred."),
    ] = {}
    code_page: Annotated[
        CodePage | None,
        Meta(description="The character set of tables that are not in Unicode."),
    ] = None
    holdout: Annotated[float, Meta(gt=0, lt=1)] | None = None
    normalize: Literal["standard", "unit", "none"] = "standard"
    resize: Annotated[
        Side | Annotated[tuple[Side, ...], Meta(min_length=2, max_length=2)] | None,
        Meta(
            description="The size that picture files are stretched to: one number, or "
            "[height, width]. Default: the commonest size among the training pictures."
        ),
    ] = None
    crop: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(
            description="In training, pad each image by this many pixels on every side, "
            "and cut out its own size at a random place.",
        ),
    ] = None
    flip: Annotated[
        bool | None,
        Meta(description="In training, mirror a random half of the images left to right."),
    ] = None

    def splits(self) -> dict[str, str | tuple[str, ...] | ArrayFiles]:
        """The files of each split that has some, the training set first."""
        return {split: files for split in SPLITS if (files := getattr(self, split))}

    def path(self, name: str) -> Path:
        return Path(self.root, os.path.expanduser(name))


class Model(_Table, frozen=True, kw_only=True):
    layers: Annotated[tuple[AnyLayer, ...], Meta(min_length=1)] | None = None
    loss: LossName | AnyLoss | None = None
    python: PathText | None = None
    options: dict[str, Any] = {}
    static: bool = False
    init_from: PathText | None = None

    @property
    def may_read_ids(self) -> bool:
        return not self.layers or any(isinstance(layer, Embedding) for layer in self.layers)

    @property
    def full_loss(self) -> Loss:
        """A name is short for a table with that type."""
        loss: Loss = (
            self.loss if isinstance(self.loss, Loss) else convert({"type": self.loss}, AnyLoss)
        )
        return loss


class Train(_Table, frozen=True, kw_only=True):
    batch: Count
    epochs: Count | None = None
    steps: Count | None = None
    grain: Count | None = None
    shuffle: bool = True
    early_stopping: EarlyStopping | None = None
    eval_every: Count | None = None
    checkpoint_every: Count | None = None
    log_every: Count | None = None


class Cluster(_Table, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=4096)] | None = None
    servers: Annotated[int, Meta(ge=0, le=4096)] = 0
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=1_000_000)] = 1800.0


class JobFile(_Table, frozen=True, kw_only=True):
    """Everything that a job file may say."""

    seed: Annotated[int, Meta(ge=0)] = 0
    data: Data
    model: Model
    train: Train
    updater: AnyUpdater
    cluster: Cluster = Cluster()
    # A run folder's job.toml has these. They are a record: a run takes its own from its files.
    fingerprints: dict[str, str] = {}


class Origin(Struct, frozen=True):
    """Where a job's keys came from."""

    file: str
    overridden: tuple[str, ...] = ()

    def where(self, key: str) -> str:
        """The start of a message about a dotted key, such as "job.toml: train.batch"."""
        from_set = any(_within(key, other) or _within(other, key) for other in self.overridden)
        return f"{self.file}: {key}" + (" (from --set)" if from_set else "")

    def error(self, key: str, problem: str) -> JobError:
        return JobError(f"{self.where(key)}: {problem}")


class Job(JobFile, frozen=True, kw_only=True):
    """A valid job, whose paths, but for those under data.root, are absolute."""

    origin: Origin


def default_grain(batch: int) -> int:
    """The largest power of two that is at most 32 and a quarter of the batch, or else 1."""
    limit = max(1, min(_MAX_DEFAULT_GRAIN, batch // 4))
    return 1 << (limit.bit_length() - 1)


def _within(key: str, table: str) -> bool:
    return key == table or key.startswith((f"{table}.", f"{table}["))
