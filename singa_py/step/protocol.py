"""The messages of a run. A piece of work goes round once:

    coordinator --Dispatch--> shards --TaskParameters--> workers --Push--> shards
                                                        shards --Reduced--> coordinator

The next Dispatch commits that work and hands out the following one. Steps count from 0 here, and
a version is the number of steps that the parameters have taken. Arrays are made by `gradient.pack`.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from singa_py.comm import Message, Peer
from singa_py.comm.segment import SegmentHandle
from singa_py.step.layout import Slot
from singa_py.tree import Span

PROTOCOL = 6
"""Rises when a message changes, so that peers of two releases are refused and not misread.
For that, `Hello` and `Refusal` keep their names and the order of their fields."""


class _Fields(Struct, frozen=True, array_like=True):
    pass


class _Message(_Fields, frozen=True, tag=True):
    pass


class Work(_Fields, frozen=True):
    """One tree to add up. Its leaves are a batch's grains, a split's grains or a round's groups."""

    number: int
    step: int
    """The batch, or the first batch of a round. To evaluate, the steps that the model has taken."""
    group: int
    version: int
    """The version of the parameters to compute with."""
    leaves: int
    evaluate: str | None = None
    """The split to evaluate, or None to train."""
    audit: Literal["counted", "compared"] | None = None
    """Shards compare the answers to audited work. "compared" work is only a repeat."""
    lr: float | None = None
    """For a round: the rate to which a plateau schedule has fallen, if any."""
    repeats: int | None = None
    """For "compared" work: the number of the work that counts."""


class Relay(_Fields, frozen=True):
    """The worker that adds up one machine's span of leaves before the sum crosses the network."""

    worker: Peer
    span: Span


class Task(_Fields, frozen=True):
    """One worker's span of the leaves of a piece of work."""

    number: int
    work: Work
    worker: Peer
    worker_id: int
    """Names the worker to the shards for one generation. Shard i's own process has id i."""
    span: Span
    relay: Relay | None = None
    has_state: bool = False
    """In mode "local": whether the worker still has the group's updater state from last round."""
    helpers: tuple[Peer, ...] = ()
    """In mode "local": other workers that share the grains of the group's steps."""


class TaskRange(_Fields, frozen=True):
    """Tasks with consecutive numbers, whose worker ids and groups lie at equal distances."""

    work: Work
    count: int
    number: int
    worker_id: int
    group: int | None
    """These three are of the first task. With a group, workers need their groups' states too."""
    worker_stride: int
    group_stride: int


class Member(_Fields, frozen=True):
    """A process that has been admitted, and its place in the run."""

    peer: Peer
    number: int
    shard: int | None


class Verdict(_Fields, frozen=True):
    """What `update.judge` decides about a step."""

    rate: float
    clip: float
    norm: float
    is_skipped: bool
    """A skipped step counts, but changes nothing."""


class Commit(_Fields, frozen=True):
    work: int
    version: int
    """The version that the update makes."""
    verdict: Verdict
    keep_from: int
    """The oldest version that may still be read."""


class TaskStats(_Fields, frozen=True):
    """What a worker has done since its last report."""

    worker: int
    task: int
    subtree: Span | None
    """The subtree of the task that is now done. None from a helper, or for a burst."""
    grains: int
    seconds: dict[str, float]
    skipped: tuple[int, ...] = ()
    """The steps of a round that were not finite."""


class Hello(_Message, frozen=True):
    """A process asks the coordinator to join. `identity` covers the job, data and versions."""

    identity: dict[str, str]
    slot: Slot
    host: str
    machine: str
    pid: int
    threads: int
    has_taken_part: bool = False
    """Whether it was admitted before: by an earlier coordinator, or until it was dropped."""
    memory_probe: SegmentHandle | None = None
    """If the coordinator can open this segment, it can share memory with the process."""
    wants_summary: bool = False
    """Set by a server that reads no data. It cannot join yet, and gives only its versions."""
    wants_module: bool = False
    """Likewise, by a process that needs the run's imported PyTorch module to build the model."""


class SummaryReply(_Message, frozen=True):
    """The answer to `wants_summary`. Array: the `Summary` of the data and model, as JSON."""


class ModuleReply(_Message, frozen=True):
    """The answer to `wants_module`. Array: the bytes of the stored module, if the run has one."""


class UnknownSender(_Message, frozen=True):
    """Coordinator to a process that it has not admitted, which then says Hello again."""


class Refusal(_Message, frozen=True):
    reason: str
    by_audit: bool = False


class Welcome(_Message, frozen=True):
    """Coordinator to a process: drop all state and begin this generation."""

    shards: list[Peer]
    number: int
    shard: int | None
    bucket_floats: int
    step: int
    shared_memory: SegmentHandle | None = None
    """If given, the workers that hold shards take their steps there, in bursts."""
    others: tuple[Member, ...] = ()
    """The receiver passes the message on to these; see `links.spread`."""


class Heartbeat(_Message, frozen=True):
    """A process to the coordinator, twice a second."""

    sent: int
    """How many numbered messages it has sent, so that the loss of the last one shows."""
    has_lost: bool
    """Whether it has missed a numbered message."""
    has_computed: bool
    """Whether it has computed since the last heartbeat."""
    asks_to_stop: bool


class CoordinatorHeartbeat(_Message, frozen=True):
    """The coordinator to each process, twice a second."""

    sent: int
    step: int
    lost_after: float
    """The seconds of silence after which a process that cannot be replaced is given up."""


class Departed(_Message, frozen=True):
    """Coordinator to every process: drop the messages that are queued for these peers."""

    peers: list[Peer]
    others: tuple[Member, ...] = ()
    """As in `Welcome`."""


class Failed(_Message, frozen=True):
    """A process to the coordinator: the job itself is at fault, so no other process should try."""

    status: int
    message: str


class ProfileData(_Message, frozen=True):
    """A process to the coordinator, under `cluster.profile`."""

    seconds: dict[str, float]
    """By phase or op."""
    spans: list[tuple[str, float, float]]
    """Each is a name, a time of day and a duration."""


class End(_Message, frozen=True):
    """Coordinator to every process: the run is over."""

    finished: bool
    failure: Failed | None = None


class Dispatch(_Message, frozen=True):
    """Coordinator to shard: apply the commit, then send each task's worker its parameters."""

    commit: Commit | None
    oldest: int
    """Work with a lower number is over."""
    ranges: list[TaskRange]
    tasks: list[Task]
    """The same tasks in full, but only for shard 0, which shares the coordinator's process."""


class Introduction(_Message, frozen=True):
    """Worker to shard: send the parameters for this id here. The coordinator lists no workers."""

    worker_id: int


class Burst(_Message, frozen=True):
    """Coordinator to the other shards: take steps in shared memory until worker 0 ends them."""

    slowness: tuple[float, ...]
    """Each worker's relative time for a grain, by which the grains are split."""
    lr: float | None = None
    """The rate to which a plateau schedule has fallen, if any."""


class LoadState(_Message, frozen=True):
    """Coordinator to shard: take these states, and answer with an empty ShardState."""

    version: int
    names: list[str]
    is_saved: bool
    """Whether these rows are in a checkpoint's files already, so the next one can omit them."""
    start: int
    """The first of the model's dense elements that this piece covers, over all shards."""


class SaveState(_Message, frozen=True):
    """Coordinator to shard: send what a checkpoint needs."""

    is_outline: bool
    """If so, the answer has only the ids of the changed rows, and the rows of past versions."""


class FetchState(_Message, frozen=True):
    """Coordinator to shard: send your part of one state's dense elements `start` to `stop`.

    Arrays: for each table, the ids of the rows wanted. No update comes before the answer is read.
    """

    name: str
    start: int
    stop: int


class CopyBest(_Message, frozen=True):
    """Coordinator to shard: remember the model for early stopping, or go back to that model."""

    restore: bool


class SwapAverage(_Message, frozen=True):
    """Coordinator to shard: exchange the weights with their running average."""


class ShardState(_Message, frozen=True):
    """A shard's answer to any of the five messages above. Arrays: `Parameters` for each name."""

    names: list[str]


class TaskParameters(_Message, frozen=True):
    """Shard to worker. Arrays: its weights, then the group's updater states, without table rows."""

    number: int
    work: int
    shard: int
    oldest: int
    task: Task | None
    """The task of that number. Only shard 0 knows it."""


class Pull(_Message, frozen=True):
    """Worker to shard. Arrays: for each table, the ids of the rows wanted."""

    number: int
    version: int
    group: int | None
    """The group whose updater state is wanted too."""
    evaluates: bool = False
    """If so, it gets the running average of the rows, where the job keeps one."""


class TableRows(_Message, frozen=True):
    """A shard's answer to a Pull. Arrays: as in TaskParameters, but table rows only.

    Rows of a version yet to come are sent early, and those that change follow as a patch.
    """

    pull: int
    shard: int
    version: int
    """The version of the rows, or of the earlier rows that this patch corrects."""
    is_patch: bool


class Push(_Message, frozen=True):
    """Worker to shard: one bucket of a subtree's gradient.

    Bucket 0 is a whole `Gradient`, with metrics and table rows, followed in mode "local" by the
    group's updater states. Any other bucket is one array. See also `without_zeros`.
    """

    task: int
    work: Work
    span: Span
    """The task's leaves."""
    subtree: Span
    shard: int
    bucket: int
    stats: list[TaskStats]


class RelayedPush(_Message, frozen=True):
    """Worker to relay: a Push to add to the others of this span."""

    span: Span
    push: Push


class HelpRequest(_Message, frozen=True):
    """A group's worker to a helper: compute these grains. Arrays: the group's weights."""

    task: int
    step: int
    leaves: int
    span: Span


class HelpReply(_Message, frozen=True):
    """A helper's answer for one subtree. Arrays: its whole gradient."""

    step: int
    subtree: Span
    stats: TaskStats


class TasksDone(_Message, frozen=True):
    """Shard 0 to the coordinator, which shares its process, as pushes arrive."""

    stats: list[TaskStats]


class Deviation(_Fields, frozen=True):
    """A Push of audited work that differs from the first for its subtree and bucket."""

    task: int
    subtree: Span
    bucket: int
    variant: int
    """The same for equal pushes to one shard."""


class Answers(_Message, frozen=True):
    """Shard to coordinator: the tasks of audited work, or of its repeats, that have reached it."""

    work: int
    complete: list[Span]
    """Ranges of task numbers. Each task is reported once."""
    partial: list[int]
    """The tasks of which only a part had come when the sum was complete."""
    deviations: list[Deviation]


class Reduced(_Message, frozen=True):
    """Shard to coordinator: every leaf has arrived. Arrays: the metric sums, then the `Squares`."""

    work: int


ToShard = LoadState | Dispatch | Burst | SaveState | FetchState | CopyBest | SwapAverage
FromShard = ShardState | TasksDone | Answers | Reduced
"""These two kinds are numbered, since none may be lost. Any other may be lost, or come twice."""
ForWorker = TaskParameters | TableRows | RelayedPush | HelpRequest | HelpReply
ForCoordinator = FromShard | Hello | Heartbeat | Failed | ProfileData
_Reply = SummaryReply | ModuleReply
ForNode = UnknownSender | Refusal | Welcome | CoordinatorHeartbeat | Departed | End | _Reply
Body = ToShard | Introduction | Pull | Push | ForWorker | ForCoordinator | ForNode

Header = tuple[int, int, Body]
"""The generation, the message's number or 0, and the body. Each Welcome begins a generation."""

Post = Callable[[Peer, Message[Header]], None]
Send = Callable[[Peer, Message[Body]], None]
