"""The bytes that a command's processes need on one machine, with shared pages counted once.

A plan's buffers come from a dry run, and the copies of the model are counted by the layout. The
figures for a bare process were measured on Linux, with every kernel in the cache.
"""

import functools
import sys
from typing import NamedTuple

import numpy as np

from singa_py.data.feed import Dataset
from singa_py.data.residence import Residence
from singa_py.graph import Parameter
from singa_py.graph.leaves import Learned
from singa_py.graph.plan.capture import nodes_for
from singa_py.job import Job, Training, TrainingSpec
from singa_py.job.building.training import Fit
from singa_py.kernels.runtime.arena import Arena, Placement, placeholder
from singa_py.kernels.runtime.program import ceil_div
from singa_py.machine import LARGEST_KEPT_BUFFER
from singa_py.step.modes import state_names
from singa_py.step.passes import Destination, Selection, evaluated_grains, stretch
from singa_py.step.planned_passes import TracedPass
from singa_py.step.shares import split_evenly
from singa_py.tree import Span, subtrees

_FIRST_PROCESS = 115_000_000  # Python, NumPy, numba and the loaded kernels
_FORKED_PROCESS = 25_000_000  # a child shares most of that with its parent
_FURTHER_RANK = 50_000_000  # an MPI rank and its supervisor share only the libraries' files
_PER_NODE = 24_000  # the Python objects of a worker's traced graphs, dry runs and plans
_SAVING = 35_000_000  # the pieces of the state that a save has in hand
_SAVING_ROWS = 20_000_000  # and the file of a sparse table's rows that it is making
_EAGER_COPIES = 4  # of a graph's values: eager backward keeps them, what they save, and gradients


class Load(NamedTuple):
    """What one command runs on this machine."""

    workers: int
    servers: int
    shards: float
    """The share of all the shards, from 0 to 1."""
    all_workers: int
    """The workers that the run is known to have, on any machine."""
    are_ranks: bool = False
    """Whether an MPI launcher started the processes."""

    @classmethod
    def whole(cls, job: Job) -> "Load":
        """Every process of the job, as `singa-py train` starts them."""
        workers = job.cluster.workers or 1
        return cls(workers, job.cluster.servers, 1, workers)


def bare_processes(load: Load) -> int:
    """What the processes take with no model and no data."""
    if load == Load(workers=1, servers=0, shards=1, all_workers=1):
        return _FIRST_PROCESS
    each = _FURTHER_RANK if load.are_ranks else _FORKED_PROCESS
    return _FIRST_PROCESS + (load.workers + load.servers) * each


class Peak(NamedTuple):
    """Bytes, by what they hold."""

    processes: int
    parameters: int
    """With their updater's state, and their copies in messages."""
    gradients: int
    activations: int
    data: int

    @property
    def total(self) -> int:
        return sum(self)


class _Passes(NamedTuple):
    """What it takes an executor to compute a subtree."""

    widest: int
    """In grains."""
    gradients: int
    """The dense gradients that exist at once, besides the result."""


@functools.cache
def _passes(leaves: int, most_grains: int) -> _Passes:
    if leaves <= most_grains:
        return _Passes(leaves, 0)
    left, right = (half.size for half in Span(0, leaves).halves())
    first, second = _passes(left, most_grains), _passes(right, most_grains)
    for_right = 0 if right <= most_grains else 1 + second.gradients
    return _Passes(max(first.widest, second.widest), max(first.gradients, for_right))


class Footprint:
    def __init__(self, training: TrainingSpec, load: Load) -> None:
        self._training, self._load, job = training, load, training.job
        self._leaves = training.grains(0)
        self._dense = 4 * training.declarations.size("dense")
        is_local = load.workers == load.all_workers and load.shards == 1
        can_share = sys.platform == "linux" and not job.cluster.audit and job.cluster.gpu is None
        has_bursts = job.train.mode == "sync" and is_local and not job.cluster.servers
        self._sends_messages = not (has_bursts and (load.workers == 1 or can_share))
        # In the modes with groups, each step is split among the workers of one group.
        team = ceil_div(load.all_workers, job.train.groups or 1)
        spans = split_evenly(self._leaves, max(1, min(team, self._leaves)))
        self._subtrees = [x for span in spans for x in subtrees(span, Span(0, self._leaves))]
        self._team = len(spans)
        self._traced: dict[int, TracedPass] = {}
        self._evaluations: dict[tuple[Dataset, int], TracedPass] = {}
        datasets = training.data if isinstance(training, Training) and load.workers else {}
        self.data = Residence(datasets.values())

    @property
    def share(self) -> int:
        """The grains of the largest subtree that a worker gets, if steps are split evenly."""
        return max(subtree.size for subtree in self._subtrees)

    def state(self) -> Peak:
        """What is needed however the passes go. It is known without tracing the model."""
        load = self._load
        gradients = self._dense * self._gradients(len(self._subtrees))
        data = load.workers * self.data.private_bytes
        return Peak(bare_processes(load), self._parameters(), int(gradients), 0, data)

    def peak(self, fit: Fit) -> Peak:
        """With steps split evenly. Of mapped data, it counts at most what the passes read."""
        state, training = self.state(), self._training
        if not isinstance(training, Training) or not self._load.workers:
            return state
        busy = min(self._load.workers, self._team * (training.job.train.groups or 1))
        passes = _passes(self.share, self.most_grains(fit))
        # At its own limit, the system would drop even these pages.
        rows = busy * passes.widest * training.grain if training.job.cluster.memory else 0
        graphs = self._load.workers * _PER_NODE * len(training.model.sample_graph._nodes)
        return state._replace(
            processes=state.processes + graphs,
            gradients=state.gradients + busy * passes.gradients * self._dense,
            activations=self._activations(training, fit, busy),
            data=state.data + self.data.mapped_by(rows),
        )

    def uneven_peak(self, fit: Fit) -> int:
        """An upper bound on `peak` if steps are split by speed, so that any worker may get most."""
        even, workers, leaves = self.peak(fit), self._load.workers, self._leaves
        if self._load.all_workers <= 1:
            return even.total
        usual, most = (_passes(size, self.most_grains(fit)) for size in (self.share, leaves))
        most_subtrees = min(leaves, 2 * self._team * leaves.bit_length())
        # A worker's one further gradient stands for what a pass takes that adds to its sibling's.
        gradients = self._dense * int(
            self._gradients(most_subtrees) + workers * (most.gradients + 1)
        )
        activations = even.activations * most.widest // usual.widest
        return even._replace(gradients=gradients, activations=activations).total

    def rough_peak(self) -> int | None:
        """Far above any `peak`, and known without a dry run. None for a model with no plans."""
        training, workers = self._training, self._load.workers
        if not isinstance(training, Training) or not training.model.is_static:
            return None
        grains = min(self._leaves, self.most_grains(Fit()))
        # An eager pass shares no buffers, and a step has at most one gradient for each grain.
        each = grains * self._eager_pass(training) + self._leaves * self._dense
        return self.state().total + self.data.mapped_bytes + workers * each

    def most_grains(self, fit: Fit) -> int:
        training = self._training
        if not isinstance(training, Training):
            return 1
        return fit.grains or training.model.grains_per_pass(training.grain)

    def segments(self, grains: int) -> int:
        """How many segments a pass of at most this many grains can recompute."""
        training = self._training
        if not isinstance(training, Training) or not training.model.is_static:
            return 0
        return len(self._trace(training, _passes(self.share, grains).widest).segments)

    def _parameters(self) -> int:
        training, load, train = self._training, self._load, self._training.job.train
        size, states = training.declarations.size, len(training.job.updater.rule.states)
        stored = len(state_names(training.job)) * 4 * size("dense", "sparse")
        frozen = training.frozen.nbytes if load.workers else 0
        pieces = _SAVING + (_SAVING_ROWS if size("sparse") else 0)
        saving = min(pieces, 2 * stored) if load.shards else 0
        if not self._sends_messages:
            return stored + saving + frozen
        # A worker has its weights, and those that it is sent by the shards of other processes.
        hosts_shards = load.shards and not training.job.cluster.servers
        sent = 1 - 1 / load.all_workers if hosts_shards else 1
        copies = 1 + sent * self._steps_in_flight()
        if train.mode == "local":
            copies += 1 + 2 * (1 + states)  # a group's change, and its state now and as it came
        elif train.mode != "sync":
            stored += ((train.staleness or train.groups or 0) + 1) * self._dense  # past versions
        return int(load.shards * stored + load.workers * copies * self._dense) + saving + frozen

    def _gradients(self, subtree_count: int) -> float:
        """How many dense gradients hold the subtrees of a step, where computed and where added."""
        load, train = self._load, self._training.job.train
        if not self._sends_messages:
            return subtree_count + (subtree_count > 1)
        computed = load.workers * ceil_div(subtree_count, self._team)
        pushed = (train.groups or 1) * (1 if train.mode == "local" else subtree_count)
        return computed + self._steps_in_flight() * load.shards * pushed

    def _steps_in_flight(self) -> int:
        train = self._training.job.train
        return 1 + (train.staleness or 0) if train.mode == "stale" else 1

    def _activations(self, training: Training, fit: Fit, busy: int) -> int:
        """`busy` workers train at once, and any may evaluate."""
        if not training.model.is_static:
            return busy * self._eager_pass(training)
        grains = _passes(self.share, self.most_grains(fit)).widest
        traced, gradient = self._trace(training, grains), placeholder(self._dense // 4)
        # A pass that adds to its sibling's gradient holds each tensor's own until it has added it.
        # Grains whose tokens overflow a plan are taken in halves.
        may_overflow = grains > 1 and bool(training.data["train"].time_axes)
        into = Destination(gradient, adds=grains < self.share or may_overflow)
        trained = traced.placement(Arena(), into, fit.recomputed)
        # When a later plan needs a larger block, the allocator keeps the old one if it is small.
        total = trained.nbytes + min(4 * trained.block, LARGEST_KEPT_BUFFER) + _inputs(traced)
        held_out = [dataset for split, dataset in training.data.items() if split != "train"]
        # A held-out set has a wide plan, and some for its end.
        total += sum(2 * _inputs(traced) for dataset in held_out if not dataset.time_axes)
        return busy * total + sum(
            min(self._load.workers, ceil_div(len(dataset), training.grain))
            * _beside(trained, self._evaluation(training, dataset, fit))
            for dataset in held_out
            if dataset.time_axes
        )

    def _eager_pass(self, training: Training) -> int:
        model, rows = training.model, min(training.grain, training.batches.size(0))
        longer = max(
            stretch(model, dataset, lambda column: column.capacity(rows, rows) / rows)
            for dataset in training.data.values()
        )
        # Each parameter also has a gradient of its own, and one in the graph.
        return int(4 * _EAGER_COPIES * rows * longer * model.floats_per_example) + 2 * self._dense

    def _evaluation(self, training: Training, dataset: Dataset, fit: Fit) -> TracedPass:
        """The widest pass over held-out sequences."""
        usual = min(self.most_grains(fit), ceil_div(training.batches.batch, training.grain))
        rows = min(len(dataset), training.grain * evaluated_grains(training.model, dataset, usual))
        if (dataset, rows) not in self._evaluations:
            # A plan has room for any examples that a pass takes, and the shortest add none.
            examples = Selection(dataset, np.full(rows, dataset.tokens().argmin()))
            traced = TracedPass(training.model, _without_values(training), training.grain, examples)
            self._evaluations[dataset, rows] = traced
        return self._evaluations[dataset, rows]

    def _trace(self, training: Training, grains: int) -> TracedPass:
        if grains not in self._traced:
            dataset, rows = training.data["train"], training.batches.size(0)
            # Tracing reads the examples, and neighbours map the fewest pages.
            chosen = np.arange(min(rows, grains * training.grain)) % len(dataset)
            examples = Selection(dataset, chosen, (0, 0))
            parameters = _without_values(training)
            self._traced[grains] = TracedPass(training.model, parameters, training.grain, examples)
        return self._traced[grains]


def _inputs(traced: TracedPass) -> int:
    leaves = [x for x in nodes_for(traced.outputs) if x.op.is_data and not x.inputs]
    return 4 * sum(x.dim.floats for x in leaves if not isinstance(x.op, Learned))


def _beside(trained: Placement, evaluation: TracedPass) -> int:
    """What an evaluation adds. It uses the block of training if that is large enough."""
    placement = evaluation.placement(Arena(), None, 0)
    reused = 4 * placement.block if placement.block <= trained.block else 0
    return placement.nbytes - reused + 2 * _inputs(evaluation)


def _without_values(training: Training) -> dict[str, Parameter]:
    """Parameters that are laid out as a worker's are, and take no memory."""
    parameters: dict[str, Parameter] = {}
    for name, tensor in training.declarations.items():
        if tensor.kind == "sparse":
            parameters[name] = training.model.stand_ins[name]  # it may exceed the address space
        elif tensor.kind == "frozen" and name in training.initial:
            parameters[name] = tensor.over(training.initial[name])  # it may need widening
        else:
            parameters[name] = tensor.over(placeholder(*tensor.shape))
    return parameters
