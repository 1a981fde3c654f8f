"""The tables of a job file. Layers, losses and updaters declare their own keys.

A field's docstring is its description in the job reference and in the JSON Schema.
"""

from enum import Enum, auto
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, convert

from singa_py.data.decoding import CodePage
from singa_py.data.files import system_path
from singa_py.data.formats.registry import FormatName
from singa_py.data.formats.tables.fields import ColumnRule, Kind, Markers, SheetName, Split
from singa_py.errors import JobError
from singa_py.job.spec.sizes import parse_size
from singa_py.nn.layer_list import AnyLayer
from singa_py.nn.layers import IdReader
from singa_py.nn.losses import AnyLoss, CrossEntropy, InBatchMatches, Loss, LossName, Mse
from singa_py.optim import AnyUpdater
from singa_py.optim.stopping import EarlyStopping
from singa_py.pretrained.settings import Lora, Pattern, Task
from singa_py.run.legacy import Legacy

Count = Annotated[int, Meta(ge=1)]
PathText = Annotated[str, Meta(min_length=1)]
ColumnName = Annotated[str, Meta(min_length=1)]
Side = Annotated[int, Meta(ge=1, le=2**14)]
Paths = PathText | Annotated[tuple[PathText, ...], Meta(min_length=1)]
ByChannel = Annotated[tuple[float, ...], Meta(min_length=1)]
Mode = Literal["sync", "stale", "local", "async"]

SPLITS = ("train", "validation", "test")
MODEL_KINDS = ("layers", "python", "pretrained", "torch")
"""The keys of [model] that each give a whole model."""
MAX_DEFAULT_GRAIN = 32


class PathKind(Enum):
    """Marks a field that holds paths relative to the job file. Loading makes them absolute."""

    FILE = auto()
    """A file or folder, or a list of them."""
    FUNCTION = auto()
    """A function in a file, as "file.py:name"."""
    FOLDER_OR_NAME = auto()
    """A folder if there is one, and otherwise a name on the hub, which stays as it is."""


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ArrayFiles(_Section, frozen=True, kw_only=True):
    """A split as arrays, each in an IDX or `.npy` file."""

    x: PathText
    """The inputs."""
    y: PathText | None = None
    """The targets, if the model needs any."""
    mask: PathText | None = None
    """A weight for each position of the loss."""


class Data(_Section, frozen=True, kw_only=True):
    root: Annotated[PathText, PathKind.FILE] = "."
    """The folder that holds the data files, relative to the job file. `~` is the home folder."""
    train: Paths | ArrayFiles | None = None
    """The training set: a file, a folder, a glob, a list of those, or array files. Required without
    `python`."""
    validation: Paths | ArrayFiles | None = None
    """Like `train`, with examples of the same shape. Early stopping needs it."""
    test: Paths | ArrayFiles | None = None
    """Like `train`, with examples of the same shape."""
    python: Annotated[PathText | None, PathKind.FUNCTION] = None
    """Instead of files, a function that makes the examples, as `"file.py:name"`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the `python` function."""
    format: FormatName | None = None
    """How the files are read. By default it is detected, but text, sequences, named arrays and
    SINGA's stores need this key."""
    context: Count | None = None
    """For `format = "text"`: the characters in a window."""
    vocabulary: PathText | None = None
    """For `format = "text"`: a file that lists each byte of the text once. The text is then read as
    bytes, and a byte's id is its position in that file."""
    fields: dict[str, str] | None = None
    """For `format = "sequences"`: each column's field in the files, such as `{ y = "tags" }`. By
    default x is `x` or `input_ids`, and y is `y`, `label` or `labels`."""
    shape: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)] | None = None
    """For `"kvfile"` and `"textfile"`, required: the shape of one example."""
    labelled: bool | None = None
    """Whether the records of a SINGA store have labels. By default they do."""
    delimiters: PathText | None = None
    """For `"textfile"`: the characters that split a line. By default, the first of semicolon,
    comma, tab and space that occurs."""
    target: str | int | Annotated[tuple[str | int, ...], Meta(min_length=1, max_length=1024)] = -1
    """A table's target column: its name, or its position from 0 (-1 is the last). A list gives
    several targets."""
    sheet: SheetName | dict[Split, SheetName] | None = None
    """A workbook's sheet: its name, its position from 0, or one for each split, as in
    `{ train = "2023", test = "2024" }`. By default, the only one that has the table's columns."""
    pictures: ColumnName | None = None
    """For `format = "picture_table"`, required: the column that names each picture's file."""
    picture_folder: PathText | None = None
    """For `"picture_table"`: where those names start, seen from the table's folder or else from
    `root`. By default the table's folder, a folder beside it with its name, or `root`."""
    text: PathText | Annotated[tuple[PathText, ...], Meta(min_length=1, max_length=2)] | None = None
    """For `model.pretrained`: a table's column of texts, or a list of two for pairs. The task
    `"generate"` reads the chats in a column `messages` by default, and has answers only if `target`
    names a column other than by -1."""
    header: bool | None = None
    """Whether a table's first row holds column names. By default it is detected."""
    separator: Literal[",", ";", "\t", "|", " "] | None = None
    """The character between the cells of a CSV file. By default it is detected."""
    quotes: bool | None = None
    """With false, a quote in a CSV file is a character like any other, and each line is a row. Many
    tab-separated files of texts need it. `separator` is then a tab by default."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. By default it is detected."""
    missing: Markers = ()
    """Cells of a table that stand for a missing value, as text or numbers."""
    labels: dict[str, str] = {}
    """Labels to rename, as `{ old = new }`."""
    columns: dict[str, Kind | ColumnRule] = {}
    """The kinds of a table's columns, by name. They replace the inferred kinds."""
    code_page: CodePage | None = None
    """The character set of tables that are not in Unicode."""
    clip_targets: bool | None = None
    """In a table's training rows, a quantity that lies far from the rest counts as the nearest one
    that does not. Held-out rows keep their values."""
    check_totals: bool | None = None
    """Whether to look for rows of totals, as by default. One is refused in a CSV file, and skipped
    in a workbook."""
    holdout: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The fraction of the training rows that becomes the test set. The seed picks the rows, and
    both parts keep file order. Of a text, the end is held out. Not together with `test`."""
    validation_share: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """Like `holdout`, for the validation set: a further fraction of all the rows of `train`. Not
    together with `validation`."""
    fold: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)] | None = None
    """For cross-validation, `[i, k]`: the rows that `holdout` leaves are dealt into k folds by the
    seed, and fold i, counted from 1, is the validation set. It wins over `validation_share`."""
    stratify: bool | None = None
    """Whether `holdout`, `validation_share` and `fold` take the same share of each class. The first
    two then leave each class at least one example to train on. It has no effect unless an example's
    target is a class."""
    group: ColumnName | None = None
    """A table's column whose equal values stay in one split, such as a patient's id. It is no
    input."""
    time: ColumnName | None = None
    """A table's column of dates or numbers. The latest rows become the test set, and those before
    them the validation set. Not together with `group` or `stratify`."""
    weight: ColumnName | None = None
    """A table's column that says how much each row counts in the loss and the scores. It is no
    input, and a model in Python gets it as the column `mask`."""
    normalize: Literal["standard", "robust", "unit", "fixed", "none"] = "standard"
    """`"standard"` is by the mean and deviation of each column or channel in the training set, and
    `"robust"` by its median and interquartile range. `"unit"` is (x / 255 - `mean`) / `std`, and
    `"fixed"` is (x - `mean`) / `std` * `scale`. A constant column is only centred, and ids are
    never scaled. With `model.torch`, the default is `"none"`."""
    soft_clip: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    """A bound c for scaled inputs: each z becomes z / sqrt(1 + (z / c)^2). 3 is usual."""
    mean: float | ByChannel | PathText | None = None
    """For `"fixed"` and `"unit"`: a number, a list with one for each channel or column, or a SINGA
    store whose one record has a mean for each value. By default 0."""
    std: float | ByChannel | PathText | None = None
    """For `"fixed"` and `"unit"`: like `mean`. By default 1."""
    scale: float | None = None
    """For `"fixed"`: the last factor. By default 1."""
    resize: Side | Annotated[tuple[Side, ...], Meta(min_length=2, max_length=2)] | None = None
    """The size that picture files are resized to: one number, or [height, width]. By default, the
    commonest size among the training pictures."""
    crop: Annotated[int, Meta(ge=0)] | None = None
    """In training, pad each image by this many pixels on every side, then crop it back to its size
    at a random place."""
    crop_to: Side | None = None
    """Cut a square with this side from each image: at a random place in training, and otherwise at
    the top left."""
    flip: bool | None = None
    """In training, mirror a random half of the images left to right."""

    @property
    def states_scaling(self) -> bool:
        return self.normalize == "fixed" or (self.mean, self.std) != (None, None)

    @property
    def target_count(self) -> int:
        return len(self.target) if isinstance(self.target, tuple) else 1

    @property
    def shares(self) -> dict[str, float]:
        """By split, the share of the training rows that it takes."""
        validation = 1 / self.fold[1] if self.fold else self.validation_share
        stated = {"test": self.holdout, "validation": validation}
        return {split: share for split, share in stated.items() if share}

    def splits(self) -> dict[str, str | tuple[str, ...] | ArrayFiles]:
        """The files of each split that has some, the training set first."""
        return {split: files for split in SPLITS if (files := getattr(self, split))}

    def path(self, name: str) -> Path:
        return Path(self.root, system_path(name))


class Model(_Section, frozen=True, kw_only=True):
    layers: Annotated[tuple[AnyLayer, ...], Meta(min_length=1)] | None = None
    """The layers, in order. Required unless another key gives the model."""
    loss: LossName | AnyLoss | None = None
    """A name, or a table with that `type`. Required with `layers`. The task `"classify"` has
    `cross_entropy` by default, and `"regress"` `mse`."""
    python: Annotated[PathText | None, PathKind.FUNCTION] = None
    """Instead of `layers` and `loss`, a function as `"file.py:name"`."""
    torch: Annotated[PathText | None, PathKind.FUNCTION] = None
    """Instead of `layers`, a PyTorch module: its class, or a function that gives it, as
    `"file.py:name"`. Without `loss`, the module returns its own. See docs/guides/modules.md."""
    options: dict[str, Any] = {}
    """Keyword arguments for the `python` function, or for that of `torch`."""
    static: bool = False
    """Whether the `python` function builds the same graph for every batch."""
    fast_algorithms: bool = False
    """Whether ops may take faster algorithms that round differently, such as Winograd's for 3 x 3
    convolutions. It changes the result's bits, which stay the same on any layout. With `pretrained`
    or `torch`, the default is true."""
    members: Annotated[int, Meta(ge=1, le=256)] | None = None
    """Train this many copies of `layers` side by side, each from its own initial values and with
    its own dropout. The model's scores are the mean of theirs."""
    folds: Annotated[int, Meta(ge=2, le=1_000_000)] | None = None
    """Deal the training examples into this many folds, which the `members` take turns at leaving
    out. A job with no validation set then validates on them: each example is scored by the members
    that left it out."""
    pretrained: Annotated[PathText | None, PathKind.FOLDER_OR_NAME] = None
    """Instead of `layers`, a model to fine-tune: its folder, or its name on the Hugging Face hub,
    as `"owner/name"` or `"owner/name@revision"`. See docs/reference/pretrained.md."""
    task: Task | None = None
    """For `pretrained`, required: what the model learns."""
    lora: Lora | None = None
    """For `pretrained`: train only small adapters, and a new head."""
    freeze: tuple[Pattern, ...] | None = None
    """For `pretrained`: the tensors to keep as they are. A pattern matches whole parts of a dotted
    name, as `"embeddings"` and `"encoder.layer.[0-3]"` do, and `*` stands for any text."""
    max_tokens: Count | None = None
    """For `pretrained`: longer texts are cut to this many tokens, and counted. By default, the
    model's own limit."""
    init_from: Annotated[Paths | None, PathKind.FILE] = None
    """Initial values: a safetensors file, a finished run's folder, or a checkpoint of ours or of
    SINGA. Parameters that the file lacks start at random, and a tensor that matches no parameter is
    refused. With a list of files, later files win and unknown names are skipped. A run's classes,
    columns, categories and characters are matched by name, and its fitted scaling is kept."""

    @property
    def kind(self) -> str:
        """The one of MODEL_KINDS that gives this model."""
        return next((key for key in reversed(MODEL_KINDS) if getattr(self, key)), "layers")

    @property
    def initial_paths(self) -> tuple[str, ...]:
        return (self.init_from,) if isinstance(self.init_from, str) else self.init_from or ()

    @property
    def may_read_ids(self) -> bool:
        return not self.layers or any(isinstance(layer, IdReader) for layer in self.layers)

    @property
    def has_soft_labels(self) -> bool:
        return isinstance(self.loss, CrossEntropy) and self.loss.soft_labels

    @property
    def reads_y(self) -> bool:
        return (self.loss is None and self.task is None) or self.full_loss.reads_y

    @property
    def known_loss(self) -> Loss | None:
        """None if the model's own code computes the loss."""
        return None if self.loss is None and self.task is None else self.full_loss

    @property
    def full_loss(self) -> Loss:
        """The loss with its defaults. A name is short for a table with that `type`."""
        if self.loss is None and self.task:
            losses: dict[str, Loss] = {"regress": Mse(), "embed": InBatchMatches()}
            return losses.get(self.task, CrossEntropy())
        loss: Loss = (
            self.loss if isinstance(self.loss, Loss) else convert({"type": self.loss}, AnyLoss)
        )
        return loss


class Train(_Section, frozen=True, kw_only=True):
    batch: Count
    """Examples in a step, over all workers together."""
    epochs: Count | None = None
    """Passes over the training set. This or `steps` is required."""
    steps: Count | None = None
    """How long to train; it wins over `epochs`. A run has at most 2^32."""
    grain: Count | None = None
    """The number of consecutive examples that are computed together, at most `batch`. It changes
    the result's bits, and a step can use at most one worker for each grain. By default, the largest
    power of two that is at most 32 and at most a quarter of the batch, or 1 for a batch under 8.
    If the examples of a pretrained model see each other, it is by default the batch, up to 32."""
    shuffle: bool = True
    """Whether each epoch takes the examples in a new order."""
    drop_last: bool = False
    """Whether each epoch leaves out its last batch if that is short."""
    order: Literal["wrap", "lanes"] | None = None
    """With `shuffle = false`. `"wrap"` fills the last batch from the start of the set, and reads on
    from there. `"lanes"` gives each row of the batch its own part of a text, which that row reads
    window after window."""
    random_skip: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    """For `"wrap"`: begin after a random number of examples, from 0 to this."""
    first_step: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    """The step of the learning-rate schedule at which the run begins, to continue earlier training.
    `steps` counts from there."""
    branch_from: Annotated[PathText | None, PathKind.FILE] = None
    """Go on from another run's checkpoint, named as `"RUN"` for its newest or `"RUN@STEP"`: from
    its weights, updater state and place in the data. Steps, epochs and the schedule count from that
    run's beginning. `--from` is short for it."""
    mode: Mode = "sync"
    """How steps overlap; it changes the result. See docs/reference/modes.md."""
    staleness: Annotated[int, Meta(ge=0, le=1024)] | None = None
    """For `"stale"`, required: step t uses the parameters of step t minus this. For `"async"`: the
    most updates that may come between a group's read of the parameters and its own update; by
    default no bound."""
    groups: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """For `"local"` and `"async"`, required: the number of groups of workers. The groups take
    batches in turn."""
    period: Count | None = None
    """For `"local"`, required: the steps of each group between merges."""
    merge: Literal["average", "sum", "nesterov"] | None = None
    """For `"local"`: average the groups (the default), add up their changes, or take an outer
    Nesterov step on their mean change."""
    outer_lr: Annotated[float, Meta(gt=0)] | None = None
    """The rate of the outer Nesterov step; by default 0.7."""
    outer_momentum: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """The momentum of the outer Nesterov step; by default 0.9."""
    compression: Literal["bfloat16"] | None = None
    """For `"local"` and `"async"`: round a group's parameter change or gradient to 16 bits before
    sending it."""
    on_nonfinite: Literal["stop", "skip"] = "stop"
    """What to do when a step's loss or gradient is NaN or infinite. A skipped step is reported and
    counted, but changes no parameter, state or metric."""
    average: Annotated[float, Meta(ge=1e-6, le=1)] | None = None
    """Score and keep a running average of the dense weights, in place of the last step's. Step t
    moves it 1 / (`average` * t) of the way, so it covers about this share of the steps so far."""
    ema: Annotated[float, Meta(gt=0, le=0.999999)] | None = None
    """Score and keep an exponential moving average of the weights, in place of the last step's.
    This is its decay, such as 0.999: each step moves it 1 - `ema` of the way."""
    early_stopping: EarlyStopping | None = None
    """When to stop before the last step."""
    eval_every: Count | None = None
    """Steps between evaluations of the validation set, or else of the test set; by default an
    epoch, if there is a validation set. Both are evaluated at the end."""
    test_every: Count | None = None
    """Steps between evaluations of the test set, even if there is a validation set."""
    snapshot: Annotated[PathText | None, PathKind.FILE] = None
    """A file, relative to the job file, that also gets the finished model. `{step}` in the name
    stands for `first_step` plus the steps taken."""
    snapshot_every: Count | None = None
    """Also write `snapshot` during the run, whenever `{step}` is `snapshot_after` plus a multiple
    of this."""
    snapshot_after: Count | None = None
    """The `{step}` from which `snapshot_every` counts; by default 0."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. It wins over `checkpoint_seconds`."""
    checkpoint_seconds: Annotated[float, Meta(gt=0)] | None = None
    """Seconds between checkpoints. By default 30, or more if saves would cost 2% of the time."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    keep_every: Count | None = None
    """Also save a checkpoint at each multiple of this many steps, and keep it for good, to use or
    branch from as `RUN@STEP`."""
    log_every: Count | None = None
    """Steps between lines of metrics; by default 100. An evaluation and the last step also write
    one."""

    @property
    def is_averaged(self) -> bool:
        return bool(self.average or self.ema)


class Cluster(_Section, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Worker processes. By default one process does everything."""
    servers: Annotated[int, Meta(ge=0, le=4096)] = 0
    """Dedicated parameter servers. With 0, each worker hosts a shard."""
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Threads in each worker; by default a share of the granted cores."""
    memory: Annotated[str | None, Meta(examples=["2GB", "512MiB"])] = None
    """The most memory for all of a command's processes on one machine, such as `"2GB"` or
    `"512MiB"`; by default what the cgroup, Slurm or the machine grants. To fit, training takes
    fewer grains a pass and recomputes activations."""
    device: Annotated[str, Meta(examples=["cpu", "gpu(0)"])] = "cpu"
    """Where workers compute: `"cpu"`, or a GPU such as `"gpu(0)"`, which is experimental. Under
    mpirun, the other workers of a machine take the next GPUs."""
    timeout: Annotated[float, Meta(gt=0, le=1_000_000)] = 1800.0
    """Seconds that a process waits for an absent peer."""
    freeze_timeout: Annotated[float, Meta(ge=1, le=1_000_000)] = 20.0
    """Seconds without a heartbeat after which a process counts as frozen; at most half of
    `timeout`. A busy process still has a heartbeat."""
    max_restarts: Annotated[int, Meta(ge=0)] = 3
    """How many times a command restarts from a checkpoint by itself after a fault."""
    audit: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The fraction of the work that another worker computes again, to compare the results."""
    profile: bool = False
    """Whether to print the time by phase and op, and write a trace."""

    @property
    def memory_bytes(self) -> int | None:
        return parse_size(self.memory or "")

    @property
    def gpu(self) -> int | None:
        """The number in `device`, if that is a GPU."""
        return int(self.device[4:-1]) if self.device.startswith("gpu") else None

    @property
    def frozen_after(self) -> float:
        """`freeze_timeout`, capped so that a replacement can start before its peers give up."""
        return min(self.freeze_timeout, self.timeout / 2)


class JobFile(_Section, frozen=True, kw_only=True):
    """The keys of a job file."""

    seed: Annotated[int, Meta(ge=0)] = 0
    """Decides the initial values, the shuffling, dropout, random crops and flips, and the holdout.
    Below 2^63. Write it before the first `[table]`."""
    legacy: tuple[Legacy, ...] = ()
    """Behaviours of an earlier release to keep, although they have been corrected. A run that it
    stored keeps them by itself. See docs/guides/upgrading.md."""
    data: Data
    """The examples, and how they are prepared."""
    model: Model
    """The layers and the loss."""
    train: Train
    """Batches, length, evaluation and checkpoints."""
    updater: AnyUpdater
    """How a gradient changes the parameters."""
    cluster: Cluster = Cluster()
    """Processes, threads and memory. Nothing here changes the result."""
    fingerprints: dict[str, str] = {}
    """In a run folder's `job.toml`, the hashes of the job's data and files. They are only a record:
    each run computes them again."""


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
    """The dotted keys that --set changed."""
    places: dict[str, str] = {}
    """For a translated job.conf: the line and field that each dotted key came from."""
    notices: tuple[str, ...] = ()
    """The translation's notices for the user."""
    inputs: tuple[str, ...] = ()
    """The paths of the files that stand for Python objects, which the run keeps."""
    parent: str | None = None
    """A copy of the run in `train.branch_from`, which is read in its place."""

    def where(self, key: str) -> str:
        """The start of a message about a dotted key, such as "job.toml: train.batch"."""
        from_set = any(_within(key, other) or _within(other, key) for other in self.overridden)
        if not from_set and (tables := [other for other in self.places if _within(key, other)]):
            return f"{self.places[max(tables, key=len)]} (as {key})"
        return f"{self.file}: {key}" + (" (from --set)" if from_set else "")

    def error(self, key: str, problem: str) -> JobError:
        return JobError(f"{self.where(key)}: {problem}")


class Job(JobFile, frozen=True, kw_only=True):
    """A valid job. Its paths are absolute, except data files, which are relative to data.root."""

    origin: Origin

    @property
    def has_earlier(self) -> bool:
        """Whether it may start from the weights of an earlier run."""
        return bool(self.model.init_from or self.train.branch_from)


def default_grain(batch: int) -> int:
    """The largest power of two that is at most 32 and a quarter of the batch, or else 1."""
    limit = max(1, min(MAX_DEFAULT_GRAIN, batch // 4))
    return 1 << (limit.bit_length() - 1)


def _within(key: str, table: str) -> bool:
    return key == table or key.startswith((f"{table}.", f"{table}["))
