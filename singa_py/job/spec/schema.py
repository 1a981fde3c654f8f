"""The tables of a job file. Layers, losses and updaters keep their settings themselves."""

import os
from enum import Enum, auto
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, convert

from singa_py.data.decoding import CodePage
from singa_py.data.formats.registry import FormatName
from singa_py.data.formats.tables.fields import ColumnRule, Kind
from singa_py.errors import JobError
from singa_py.nn.layer_list import AnyLayer
from singa_py.nn.layers import IdReader
from singa_py.nn.losses import AnyLoss, Loss, LossName
from singa_py.optim import AnyUpdater
from singa_py.optim.stopping import EarlyStopping

Count = Annotated[int, Meta(ge=1)]
PathText = Annotated[str, Meta(min_length=1)]
Side = Annotated[int, Meta(ge=1, le=2**14)]
Paths = PathText | Annotated[tuple[PathText, ...], Meta(min_length=1)]
Mode = Literal["sync", "stale", "local", "async"]

SPLITS = ("train", "validation", "test")
_MAX_DEFAULT_GRAIN = 32


class PathKind(Enum):
    """Marks a field that holds paths relative to the job file. Loading makes them absolute."""

    FILE = auto()
    """A file or folder, or a list of them."""
    FUNCTION = auto()
    """A function in a file, as "file.py:name"."""


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ArrayFiles(_Section, frozen=True, kw_only=True):
    """A split as arrays, each in an IDX or `.npy` file."""

    x: Annotated[PathText, Meta(description="The inputs.")]
    y: Annotated[PathText, Meta(description="The targets.")]
    mask: Annotated[
        PathText | None, Meta(description="A weight for each position of the loss.")
    ] = None


class Data(_Section, frozen=True, kw_only=True):
    root: Annotated[
        PathText,
        PathKind.FILE,
        Meta(
            description="The folder of the data files, from the job file's folder. `~` is the "
            "home folder."
        ),
    ] = "."
    train: Annotated[
        Paths | ArrayFiles | None,
        Meta(
            description="The training set: a file, a folder, a glob, a list of those, or array "
            "files. Required without `python`."
        ),
    ] = None
    validation: Annotated[
        Paths | ArrayFiles | None,
        Meta(description="Like `train`, with examples of the same shape. Early stopping needs it."),
    ] = None
    test: Annotated[
        Paths | ArrayFiles | None,
        Meta(description="Like `train`, with examples of the same shape."),
    ] = None
    python: Annotated[
        PathText | None,
        PathKind.FUNCTION,
        Meta(
            description='Instead of files, a function that makes the examples, as `"file.py:name"`.'
        ),
    ] = None
    options: Annotated[
        dict[str, Any], Meta(description="The keyword arguments of that function.")
    ] = {}
    format: Annotated[
        FormatName | None,
        Meta(description="How the files are read. Text and stores are not recognised."),
    ] = None
    context: Annotated[
        Count | None, Meta(description='For `format = "text"`: the characters in a window.')
    ] = None
    vocabulary: Annotated[
        PathText | None,
        Meta(
            description='For `format = "text"`: a file that holds each byte of the text once. The'
            " text is then read as bytes, whose ids are their places in that file."
        ),
    ] = None
    shape: Annotated[
        Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)] | None,
        Meta(description='For `"kvfile"` and `"textfile"`, required: the shape of one example.'),
    ] = None
    labelled: Annotated[
        bool | None, Meta(description="Whether a store's records have labels; by default they do.")
    ] = None
    delimiters: Annotated[
        PathText | None,
        Meta(
            description='For `"textfile"`: the characters that split a line. By default the '
            "first of semicolon, comma, tab and space that it holds."
        ),
    ] = None
    target: Annotated[
        str | int,
        Meta(
            description="A table's target column: its name, or its position from 0 (-1 is the "
            "last)."
        ),
    ] = -1
    header: Annotated[
        bool | None,
        Meta(description="Whether a table's first row holds names. By default the file shows it."),
    ] = None
    separator: Annotated[
        Literal[",", ";", "\t", "|", " "] | None,
        Meta(description="What stands between a CSV file's cells. By default the file shows it."),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        Meta(description="A table's decimal mark. By default the file shows it."),
    ] = None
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
    holdout: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        Meta(
            description="A share of the training rows that becomes the test set. The seed picks "
            "them; both parts keep file order. Of a text, its end. Not together with "
            "`test`."
        ),
    ] = None
    normalize: Annotated[
        Literal["standard", "unit", "fixed", "none"],
        Meta(
            description='`"standard"` is per column or channel, fitted on the training set, '
            '`"unit"` is bytes over 255, and `"fixed"` is (x - `mean`) / `std` * `scale`. A '
            "constant column is only centred, and ids are never scaled."
        ),
    ] = "standard"
    mean: Annotated[
        float | PathText | None,
        Meta(
            description='For `"fixed"`: a number, or a store of one record with a mean for each '
            "value. By default 0."
        ),
    ] = None
    std: Annotated[
        float | PathText | None, Meta(description='For `"fixed"`: like `mean`. By default 1.')
    ] = None
    scale: Annotated[
        float | None, Meta(description='For `"fixed"`: the last factor. By default 1.')
    ] = None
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
    crop_to: Annotated[
        Side | None,
        Meta(
            description="Cut a square with this side from each image: at a random place in "
            "training, and otherwise at the top left."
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


class Model(_Section, frozen=True, kw_only=True):
    layers: Annotated[
        Annotated[tuple[AnyLayer, ...], Meta(min_length=1)] | None,
        Meta(description="The layers, in order. Required without `python`."),
    ] = None
    loss: Annotated[
        LossName | AnyLoss | None,
        Meta(description="A name, or a table with that `type`. Required without `python`."),
    ] = None
    python: Annotated[
        PathText | None,
        PathKind.FUNCTION,
        Meta(description='Instead of `layers` and `loss`, a function as `"file.py:name"`.'),
    ] = None
    options: Annotated[
        dict[str, Any], Meta(description="The keyword arguments of that function.")
    ] = {}
    static: Annotated[
        bool, Meta(description="Whether that function's graph is always the same.")
    ] = False
    init_from: Annotated[
        Paths | None,
        PathKind.FILE,
        Meta(
            description="Initial values: a safetensors file, a finished run's folder or a SINGA "
            "checkpoint. Tensors that it lacks start at random; one that fits nothing is refused. "
            "Of a list, later files win, and unknown names are skipped."
        ),
    ] = None

    @property
    def initial_paths(self) -> tuple[str, ...]:
        return (self.init_from,) if isinstance(self.init_from, str) else self.init_from or ()

    @property
    def may_read_ids(self) -> bool:
        return not self.layers or any(isinstance(layer, IdReader) for layer in self.layers)

    @property
    def reads_y(self) -> bool:
        return self.loss is None or self.full_loss.reads_y

    @property
    def full_loss(self) -> Loss:
        """A name is short for a table with that type."""
        loss: Loss = (
            self.loss if isinstance(self.loss, Loss) else convert({"type": self.loss}, AnyLoss)
        )
        return loss


class Train(_Section, frozen=True, kw_only=True):
    batch: Annotated[Count, Meta(description="Examples in a step, over all workers together.")]
    epochs: Annotated[
        Count | None, Meta(description="Passes over the training set. This or `steps` is required.")
    ] = None
    steps: Annotated[
        Count | None,
        Meta(description="How long to train; it wins over `epochs`. A run has at most 2^32."),
    ] = None
    grain: Annotated[
        Count | None,
        Meta(
            description="Examples that are computed together, at most `batch`. It changes the "
            "bits, and a step can use at most one worker for each grain. By default "
            "the largest power of two that is at most 32 and at most a quarter of the "
            "batch, or 1 for a batch under 8."
        ),
    ] = None
    shuffle: Annotated[
        bool, Meta(description="Whether each epoch takes the examples in a new order.")
    ] = True
    drop_last: Annotated[
        bool, Meta(description="Whether each epoch leaves out its last batch if that is short.")
    ] = False
    order: Annotated[
        Literal["wrap", "lanes"] | None,
        Meta(
            description='With `shuffle = false`. `"wrap"` fills the last batch from the start of '
            'the set, and reads on from there. `"lanes"` gives each row of the batch '
            "its own share of a text, to read window after window."
        ),
    ] = None
    random_skip: Annotated[
        Annotated[int, Meta(ge=0, le=2**32)] | None,
        Meta(description='For `"wrap"`: begin after a random number of examples, from 0 to this.'),
    ] = None
    first_step: Annotated[
        Annotated[int, Meta(ge=0, le=2**32)] | None,
        Meta(
            description="The step of the rate's schedule at which the run begins, to go on from "
            "earlier training. `steps` counts from there."
        ),
    ] = None
    mode: Annotated[
        Mode,
        Meta(description="How steps overlap; it changes the result. See docs/reference/modes.md."),
    ] = "sync"
    staleness: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None,
        Meta(
            description='For `"stale"`, required: step t uses the parameters of step t minus this. '
            'For `"async"`: the most updates between a read and its own; by default no bound.'
        ),
    ] = None
    groups: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(
            description='For `"local"` and `"async"`, required: groups that take turns at batches.'
        ),
    ] = None
    period: Annotated[
        Count | None,
        Meta(description='For `"local"`, required: the steps of each group between merges.'),
    ] = None
    merge: Annotated[
        Literal["average", "sum", "nesterov"] | None,
        Meta(
            description='For `"local"`: average the groups (the default), add up their changes, '
            "or take an outer Nesterov step on their mean change."
        ),
    ] = None
    outer_lr: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="The rate of the outer Nesterov step; by default 0.7."),
    ] = None
    outer_momentum: Annotated[
        Annotated[float, Meta(ge=0, lt=1)] | None,
        Meta(description="The momentum of the outer Nesterov step; by default 0.9."),
    ] = None
    compression: Annotated[
        Literal["bfloat16"] | None,
        Meta(
            description='For `"local"` and `"async"`: round a group\'s finished change or '
            "gradient to 16 bits, and send that."
        ),
    ] = None
    on_nonfinite: Annotated[
        Literal["stop", "skip"],
        Meta(
            description="What a step does whose loss or gradient is NaN or infinite. A skipped "
            "one is named, counts as a step, and changes no parameter, state or metric."
        ),
    ] = "stop"
    early_stopping: Annotated[
        EarlyStopping | None, Meta(description="When to stop before the last step.")
    ] = None
    eval_every: Annotated[
        Count | None,
        Meta(
            description="Steps between evaluations of the validation set, or else of the test "
            "set; by default an epoch, if there is a validation set. Both are "
            "evaluated at the end."
        ),
    ] = None
    test_every: Annotated[
        Count | None,
        Meta(description="Steps between evaluations of the test set, whatever other set there is."),
    ] = None
    snapshot: Annotated[
        PathText | None,
        PathKind.FILE,
        Meta(
            description="A file, from the job file's folder, that also gets the finished model. "
            "`{step}` in it stands for `first_step` plus the steps taken."
        ),
    ] = None
    snapshot_every: Annotated[
        Count | None,
        Meta(
            description="Also write `snapshot` on the way, whenever `{step}` is `snapshot_after` "
            "plus a multiple of this."
        ),
    ] = None
    snapshot_after: Annotated[
        Count | None, Meta(description="The `{step}` of the first of those; by default 0.")
    ] = None
    checkpoint_every: Annotated[
        Count | None,
        Meta(description="Steps between checkpoints. It wins over `checkpoint_seconds`."),
    ] = None
    checkpoint_seconds: Annotated[float, Meta(gt=0, description="Seconds between checkpoints.")] = (
        30.0
    )
    keep_checkpoints: Annotated[
        Count, Meta(description="How many of the newest checkpoints are kept.")
    ] = 3
    log_every: Annotated[
        Count | None,
        Meta(
            description="Steps between lines of metrics; by default 100. An evaluation and the "
            "last step also write one."
        ),
    ] = None


class Cluster(_Section, frozen=True, kw_only=True):
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="Worker processes. By default one process does everything."),
    ] = None
    servers: Annotated[
        int,
        Meta(
            ge=0,
            le=4096,
            description="Dedicated parameter servers. With 0, each worker hosts a shard.",
        ),
    ] = 0
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="Threads in each worker; by default a share of the granted cores."),
    ] = None
    device: Annotated[
        str,
        Meta(
            description='Where workers compute: `"cpu"`, or a GPU such as `"gpu(0)"`, which is '
            "experimental. Under mpirun, a machine's further workers take the GPUs after it.",
        ),
    ] = "cpu"
    timeout: Annotated[
        float,
        Meta(gt=0, le=1_000_000, description="Seconds that a process waits for an absent peer."),
    ] = 1800.0
    freeze_timeout: Annotated[
        float,
        Meta(
            ge=1,
            le=1_000_000,
            description="Seconds without a heartbeat after which a process counts as frozen; at "
            "most half of `timeout`. A busy process still has a heartbeat.",
        ),
    ] = 20.0
    max_restarts: Annotated[
        int,
        Meta(
            ge=0,
            description="How often one command goes back to a checkpoint by itself after a fault.",
        ),
    ] = 3
    audit: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="The share of the work that is computed again by another worker, and "
            "compared.",
        ),
    ] = 0.0
    profile: Annotated[
        bool, Meta(description="Whether to print the time by phase and op, and write a trace.")
    ] = False

    @property
    def gpu(self) -> int | None:
        """The number in `device`, if that is a GPU."""
        return int(self.device[4:-1]) if self.device.startswith("gpu") else None

    @property
    def frozen_after(self) -> float:
        """Leaves a replacement the time to start before its peers give up."""
        return min(self.freeze_timeout, self.timeout / 2)


class JobFile(_Section, frozen=True, kw_only=True):
    """Everything that a job file may say."""

    seed: Annotated[
        int,
        Meta(
            ge=0,
            description="Decides the initial values, the shuffling, dropout, random crops and "
            "flips, and the holdout. It is below 2^63, and stands above the tables.",
        ),
    ] = 0
    data: Annotated[Data, Meta(description="The examples, and how they are prepared.")]
    model: Annotated[Model, Meta(description="The layers and the loss.")]
    train: Annotated[Train, Meta(description="Batches, length, evaluation and checkpoints.")]
    updater: Annotated[AnyUpdater, Meta(description="How a gradient changes the parameters.")]
    cluster: Annotated[
        Cluster, Meta(description="Processes and threads. Nothing here changes the result.")
    ] = Cluster()
    fingerprints: Annotated[
        dict[str, str],
        Meta(
            description="In a run folder's `job.toml`, the hashes of its files. They are a "
            "record: a run takes its own."
        ),
    ] = {}


PATH_KEYS = {
    f"{section}.{name}": mark
    for section, cls in {"data": Data, "model": Model, "train": Train}.items()
    for name, annotation in get_annotations(cls).items()
    for mark in get_args(annotation)
    if isinstance(mark, PathKind)
}
"""The dotted key of each field that is marked with a PathKind."""


class Origin(Struct, frozen=True):
    """Where a job's keys came from."""

    file: str
    overridden: tuple[str, ...] = ()
    places: dict[str, str] = {}
    """For a job that was translated: where a key, and all within it, stands in the file."""
    notices: tuple[str, ...] = ()
    """What the translation has to say."""

    def where(self, key: str) -> str:
        """The start of a message about a dotted key, such as "job.toml: train.batch"."""
        from_set = any(_within(key, other) or _within(other, key) for other in self.overridden)
        if not from_set and (tables := [other for other in self.places if _within(key, other)]):
            return f"{self.places[max(tables, key=len)]} (as {key})"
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
