"""The messages of a run. A piece of work goes round once:

    coordinator --Order--> shards --Parameters--> workers --Contribution--> shards
                                                  shards --Report--> coordinator

The next Order commits it and deals the following one. Steps count from 0 here, and a version is
the number of steps in the parameters. Arrays are those of `partition.pack`.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from singa_py.comm import Message, Peer
from singa_py.comm.segment import SegmentHandle
from singa_py.step.layout import Slot
from singa_py.tree import Span

PROTOCOL = 2
"""Rises when a message changes, so that peers of two releases are refused and not misread."""


Audit = Literal["counted", "compared"] | None


class _Record(Struct, frozen=True, array_like=True):
    pass


class _Header(_Record, frozen=True, tag=True):
    pass


class Work(_Record, frozen=True):
    """One tree to add up: of a batch's grains, a split's, or a round's groups."""

    number: int
    step: int
    """The batch; of a round, the first."""
    group: int
    version: int
    """Of the parameters to use."""
    leaves: int
    evaluate: str | None = None
    """The split to evaluate, or None to train."""
    audit: Audit = None
    """Shards give the digests of such answers. A compared one is for nothing else."""


class Relay(_Record, frozen=True):
    """The worker that adds up the run of one machine before it crosses the network."""

    worker: Peer
    run: Span


class Task(_Record, frozen=True):
    """One worker's share of a piece of work."""

    number: int
    work: Work
    worker: Peer
    run: Span
    relay: Relay | None = None
    has_state: bool = False
    """Whether the worker still has the group's updater state, from the round before."""
    team: tuple[Peer, ...] = ()
    """Other workers that share the grains of the group's steps."""


class Commit(_Record, frozen=True):
    work: int
    version: int
    """After it."""
    clip: float
    rate: float
    keep_from: int
    """The oldest version that may still be read."""
    is_skipped: bool = False
    """The step counts, but changes nothing."""


class TaskStats(_Record, frozen=True):
    """What a worker has done since it last said. A team mate's is for no node of the task."""

    worker: int
    task: int
    node: Span | None
    grains: int
    seconds: dict[str, float]
    skipped: tuple[int, ...] = ()
    """Steps of a round that were not finite."""


class Hello(_Header, frozen=True):
    """A process to the coordinator. `identity` covers the job, the data and the versions."""

    identity: dict[str, str]
    slot: Slot
    host: str
    node: str
    pid: int
    threads: int
    has_taken_part: bool = False
    """Under an earlier coordinator, or before it was dropped."""
    memory_probe: SegmentHandle | None = None
    """A coordinator that can reach this can share memory with the process."""


class UnknownSender(_Header, frozen=True):
    """Coordinator to a process that it does not know, which says Hello again."""


class Refusal(_Header, frozen=True):
    reason: str
    by_audit: bool = False


class Welcome(_Header, frozen=True):
    """Coordinator to a process: forget all, and begin this epoch. Array: the frozen tensors."""

    shards: list[Peer]
    number: int
    shard: int | None
    bucket_floats: int
    step: int
    shared: SegmentHandle | None = None
    """With it, steps are taken in spells."""


class Heartbeat(_Header, frozen=True):
    """A process to the coordinator, twice a second."""

    sent: int
    """The numbered messages so far, so that a lost one shows."""
    has_lost: bool
    has_computed: bool
    """Since the last beat."""
    asks_to_stop: bool


class CoordinatorHeartbeat(_Header, frozen=True):
    """The coordinator's beat to each process."""

    sent: int
    step: int
    lost_after: float
    """The silence after which a process that cannot be replaced is given up."""


class Departed(_Header, frozen=True):
    """Coordinator to every process: let go of what is queued for this one."""

    peer: Peer


class Failed(_Header, frozen=True):
    """A process to the coordinator: the job itself is at fault, so no other should try."""

    status: int
    message: str


class ProfileData(_Header, frozen=True):
    """A process to the coordinator, under `cluster.profile`."""

    seconds: dict[str, float]
    """By phase or op."""
    spans: list[tuple[str, float, float]]
    """The name, the time of day and the seconds."""


class End(_Header, frozen=True):
    """Coordinator to every process."""

    finished: bool
    failure: Failed | None = None


class Dispatch(_Header, frozen=True):
    """Coordinator to shard: commit, then send each task's worker its parameters."""

    commit: Commit | None
    oldest: int
    """Work with a lower number is over."""
    tasks: list[Task]


class Burst(_Header, frozen=True):
    """Coordinator to the other shards: take steps in shared memory, until a verdict ends them."""

    first: int
    slowness: tuple[float, ...]
    """Of each worker, by which the grains are shared out."""


class LoadState(_Header, frozen=True):
    """Coordinator to shard: take these slabs, and answer with an empty State."""

    version: int
    planes: list[str]
    is_saved: bool
    """Whether the next checkpoint can rely on earlier files for these rows."""


class SaveState(_Header, frozen=True):
    """Coordinator to shard: send what a checkpoint needs."""


class FetchModel(_Header, frozen=True):
    """Coordinator to shard: send this chunk of the model."""

    chunk: int


class CopyBest(_Header, frozen=True):
    """Coordinator to shard: remember the model for early stopping, or go back to that one."""

    restore: bool


class ShardState(_Header, frozen=True):
    """Shard to coordinator, in answer to Load, Keep, Fetch or Best. A slab for each plane."""

    planes: list[str]


class TaskParameters(_Header, frozen=True):
    """Shard to worker. Slabs without rows: the model, then the group's updater state."""

    task: Task
    shard: int
    oldest: int


class Pull(_Header, frozen=True):
    """Worker to shard. Arrays: for each table, the ids of the rows wanted."""

    number: int
    version: int
    group: int | None
    """Whose updater state is wanted too."""


class TableRows(_Header, frozen=True):
    """Shard to worker. Slabs of rows alone, as in Parameters.

    Rows of a version yet to come are sent early, and those that changed follow as a patch.
    """

    pull: int
    shard: int
    version: int
    """Of the rows, or of those that the patch is for."""
    is_patch: bool


class Push(_Header, frozen=True):
    """Worker to shard: one section of a node's sum.

    Section 0 is a slab with the tally and the tables' rows, and then the group's updater state.
    The others are one array.
    """

    task: int
    work: Work
    node: Span
    shard: int
    bucket: int
    stats_list: list[TaskStats]


class RelayedPush(_Header, frozen=True):
    """Worker to relay: a contribution to add to the others of this run."""

    run: Span
    contribution: Push


class HelpRequest(_Header, frozen=True):
    """A group's worker to a team mate: compute these grains. A slab of the group's whole model."""

    task: int
    step: int
    leaves: int
    run: Span


class HelpReply(_Header, frozen=True):
    """The answer, for one node. A slab of the whole gradient."""

    step: int
    node: Span
    stats: TaskStats


class TasksDone(_Header, frozen=True):
    """Shard 0 to the coordinator, which shares its process, as contributions come."""

    stats_list: list[TaskStats]


class PushDigest(_Header, frozen=True):
    """Shard to coordinator, for each contribution to audited work."""

    task: int
    node: Span
    bucket: int
    digest: bytes


class Reduced(_Header, frozen=True):
    """Shard to coordinator: every leaf is in.

    Arrays: the tally, then the sums of squares of the mean's blocks: dense, and for each table.
    """

    work: int


ToShard = LoadState | Dispatch | Burst | SaveState | FetchModel | CopyBest
FromShard = ShardState | TasksDone | PushDigest | Reduced
"""These two kinds are numbered, since none may be lost. Any other may be, or come twice."""
ForWorker = TaskParameters | TableRows | RelayedPush | HelpRequest | HelpReply
ForCoordinator = FromShard | Hello | Heartbeat | Failed | ProfileData
ForNode = UnknownSender | Refusal | Welcome | CoordinatorHeartbeat | Departed | End
Body = ToShard | Pull | Push | ForWorker | ForCoordinator | ForNode

Header = tuple[int, int, Body]
"""The epoch, a number or 0, and the body. An epoch lasts from one Welcome to the next."""

Post = Callable[[Peer, Message[Header]], None]
Send = Callable[[Peer, Message[Body]], None]
