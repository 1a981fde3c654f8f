"""Steps that need no messages give the bits of those that do."""

import itertools
import sys

import numpy as np
import pytest

from singa_py.comm.segment import SegmentHandle, SharedSegment
from singa_py.errors import RunError
from singa_py.job import load_job, prepare
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.program import Program
from singa_py.server.runtime import bursts, shared_memory
from singa_py.server.runtime.fused_steps import FusedSteps
from singa_py.server.scheduler.scheduler import Scheduler
from singa_py.step.executor import Executor
from singa_py.step.layout import Layout
from singa_py.step.protocol import Burst, Push
from tests.simulation.folder import Folder
from tests.simulation.jobs import MODELS, in_mode, outcome, tiny_job, undisturbed
from tests.simulation.world import World, run_alone
from tests.training.harness import write_job

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")
RARELY = {"log_every": 50, "eval_every": 70, "checkpoint_every": 90}


def run_with_probe(training, layout, memory_probe, machines=1):
    """The run folder, and the kinds of message that trained."""
    world = World(training, layout, machines=machines)
    world.memory_probe, world.is_watched = memory_probe, True
    world.start_all().run()
    bodies = [message.header[2] for _, _, message in world.sent]
    trained = [x for x in bodies if isinstance(x, Push) and not x.work.evaluate]
    return world.folder, {type(x) for x in bodies if isinstance(x, Burst)} | {*map(type, trained)}


@needs_linux
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "slowness", [(1, 1), (1, 1, 1), (3, 1, 0.6), (50, 1), (1, 50), (1,) * 7], ids=str
)
def test_any_split_in_shared_memory(model, slowness, monkeypatch):
    expected = outcome(undisturbed(model, "sync"))
    monkeypatch.setattr(Scheduler, "slownesses", lambda *_: slowness)
    memory_probe, layout = SharedSegment(1), Layout(len(slowness), 0)
    folder, kinds = run_with_probe(tiny_job(model, "sync"), layout, memory_probe.handle)
    assert kinds == {Burst}
    assert outcome(folder) == expected
    assert [sum(line["grains"]) for line in folder.metrics[:4]] == [5, 5, 5, 2]


@needs_linux
@pytest.mark.parametrize("obstacle", ["container", "machines", "servers", "audit", "limit"])
def test_messages_serve_where_memory_is_not_shared(obstacle, monkeypatch):
    region = SharedSegment(1)
    memory_probe = (
        SegmentHandle(*region.handle[:2], "another") if obstacle == "container" else region.handle
    )
    if obstacle == "limit":
        monkeypatch.setattr(shared_memory, "try_segment", lambda size: None)
    training = tiny_job("sparse", "sync", cluster={"audit": 0.5 * (obstacle == "audit")})
    layout = Layout(2, int(obstacle == "servers"))
    folder, kinds = run_with_probe(training, layout, memory_probe, 1 + (obstacle == "machines"))
    assert kinds == {Push}
    assert outcome(folder) == outcome(undisturbed("sparse", "sync"))


@needs_linux
def test_each_worker_knows_its_step_within_a_burst(monkeypatch):
    world, memory_probe = World(tiny_job("dense", "sync", **RARELY), Layout(2, 0)), SharedSegment(1)
    known, train = [], Executor.train

    def watched(executor, examples, **options):
        step = examples.counter[0]
        known.append((step, {process.node.steps_done for process in world.processes.values()}))
        return train(executor, examples, **options)

    monkeypatch.setattr(Executor, "train", watched)
    monkeypatch.setattr(bursts, "can_fuse", lambda *_: False)
    world.memory_probe = memory_probe.handle
    world.start_all().run()
    assert len(known) > 20 and all(steps == {step} for step, steps in known)


def small_job(folder, spoil=None, batch=10, **train):
    """With dropout and a schedule, so that each step differs, and a short last batch."""
    chance = np.random.default_rng(2)
    x = chance.normal(size=(403, 5)).astype(np.float32)
    y, loss = (x[:, 0] > 0).astype(np.int64), {"type": "cross_entropy"}
    if spoil == "overflow":
        x[100] = 3e38
    elif spoil == "weight":
        y[100], loss["ignore_index"] = -1, -1
    layers = [{"type": "linear", "units": 30}, {"type": "dropout"}, {"type": "linear", "units": 2}]
    job = {
        "data": {"normalize": "none"},
        "model": {"layers": layers, "loss": loss},
        "train": {"batch": batch, "grain": 2, "steps": 100, "shuffle": not spoil},
        "updater": {"type": "adam", "lr": 0.05, "schedule": {"type": "cosine"}},
    }
    training = prepare(load_job(write_job(folder, job, train=(x, y), test=(x[:9], y[:9]))))
    return in_mode(training, "sync", **RARELY, **train)


@pytest.fixture
def fused_lengths(monkeypatch):
    """How many steps each fused call took. Time ends no burst."""
    lengths, run = [], FusedSteps.run

    def watched(fused, first, count):
        taken = yield from run(fused, first, count)
        lengths.append(len(taken.rates))
        return taken

    monkeypatch.setattr(bursts, "BURST_SECONDS", 1e6)
    monkeypatch.setattr(FusedSteps, "run", watched)
    return lengths


def by_messages(training):
    return run_with_probe(training, Layout(1, 1), None)[0]


def test_fused_steps_stop_at_short_batches_and_at_what_is_due(tmp_path, fused_lengths, monkeypatch):
    training, told = small_job(tmp_path), []
    monkeypatch.setattr(Folder, "record_step", lambda _, *x: told.append((*x[:-1], [*x[-1]])))
    monkeypatch.setattr("tests.simulation.world._Display.advance", lambda _, *x: told.append(x))
    assert outcome(run_alone(training)) == outcome(by_messages(training))
    assert told[:200] == told[200:]
    assert fused_lengths == [39, 9, 20, 11, 8, 10]


@pytest.mark.parametrize(
    ("batch", "count", "passes"), [(15, 2, 2), (15, 4, 4), (10, 5, 5), (12, 3, 3), (12, 2, None)]
)
def test_threads_take_a_subtree_each_if_the_subtrees_are_alike(
    tmp_path, monkeypatch, batch, count, passes
):
    training, seen, side_by_side = small_job(tmp_path, batch=batch), set(), Program.side_by_side
    expected = outcome(by_messages(training))

    def watched(program, others):
        seen.add(len(others))
        side_by_side(program, others)

    monkeypatch.setattr(Program, "side_by_side", watched)
    threads.set_threads(count)
    assert outcome(run_alone(training)) == expected
    assert seen == ({passes} if passes else set())


@pytest.mark.parametrize("spoil", ["overflow", "weight"])
def test_fused_steps_leave_an_unusual_step_to_be_taken_alone(tmp_path, fused_lengths, spoil):
    training = small_job(tmp_path, spoil, on_nonfinite="skip")
    folder, expected = run_alone(training), by_messages(training)
    assert (outcome(folder), folder.faults) == (outcome(expected), expected.faults)
    assert fused_lengths == [9] and len(folder.faults) == 3 * (spoil == "overflow")


TABLES = """
from singa_py import graph
from singa_py.nn import Normal

def model(batch, scope):
    ids, labels = scope.ids("x"), scope.ids("y")
    wide = scope.table("wide", (3000, 70), Normal(1), sparse=True)
    narrow = scope.table("narrow", (5000, 3), Normal(1), sparse=True)
    rows = [graph.embedding(wide, ids), *(graph.embedding(narrow, x) for x in (ids, labels))]
    features = graph.concat([graph.reshape(x, (x.dim.size,)) for x in rows])
    weight = scope.parameter("weight", (2, features.dim.size), Normal(0.01))
    return graph.cross_entropy(graph.linear(features, weight), labels)
"""


@pytest.mark.parametrize("count", [1, 3])
def test_sparse_tables_are_fused_in_one_process(tmp_path, fused_lengths, monkeypatch, count):
    """The checkpoints show that the changed rows are marked, and the trail that the squares are."""
    chance, told = np.random.default_rng(3), []
    x = chance.integers(90, size=(403, 4)) * 33
    (tmp_path / "tables.py").write_text(TABLES)
    job = {
        "data": {"normalize": "none"},
        "model": {"python": "tables.py:model", "static": True},
        "train": {"batch": 10, "grain": 2, "steps": 30},
        "updater": {"type": "adam", "lr": 0.01},
    }
    training = prepare(load_job(write_job(tmp_path, job, train=(x, x[:, 0] % 2))))
    training = in_mode(training, "sync", log_every=7, checkpoint_every=10)

    def note_save(_, checkpoint):
        told.append({key: [x.tobytes() for x in rows] for key, rows in checkpoint.rows.items()})

    monkeypatch.setattr(Folder, "record_step", lambda _, *x: told.append((*x[:-1], [*x[-1]])))
    monkeypatch.setattr(Folder, "save", note_save)
    expected = outcome(by_messages(training))
    threads.set_threads(count)
    assert outcome(run_alone(training)) == expected
    assert told[:33] == told[33:] and sum(fused_lengths) == 29


def in_shared_memory(training, workers):
    region = SharedSegment(1)
    folder, kinds = run_with_probe(training, Layout(workers, 0), region.handle)
    assert kinds == {Burst}
    return folder


@needs_linux
@pytest.mark.parametrize(("workers", "batch"), [(2, 8), (2, 11), (3, 18), (3, 4), (2, 2)])
def test_workers_fuse_their_steps(tmp_path, fused_lengths, workers, batch):
    """With a short grain, two subtrees of one size in a worker, and workers that have none."""
    training = small_job(tmp_path, batch=batch)
    folder = in_shared_memory(training, workers)
    assert sum(fused_lengths) >= 95 * workers
    assert outcome(folder) == outcome(by_messages(training))
    assert sum(sum(x["grains"]) for x in folder.metrics) == sum(map(training.grains, range(100)))


@needs_linux
@pytest.mark.parametrize("spoil", ["overflow", "weight"])
def test_all_workers_leave_the_fused_steps_at_an_unusual_one(tmp_path, fused_lengths, spoil):
    training = small_job(tmp_path, spoil, on_nonfinite="skip")
    folder, expected = in_shared_memory(training, 2), by_messages(training)
    assert (outcome(folder), folder.faults) == (outcome(expected), expected.faults)
    assert fused_lengths == [9, 9]


@needs_linux
def test_workers_go_between_fused_steps_and_an_uneven_split(tmp_path, fused_lengths, monkeypatch):
    training = small_job(tmp_path)
    expected, slownesses = outcome(by_messages(training)), itertools.cycle([(1, 1), (3, 1)])
    monkeypatch.setattr(Scheduler, "slownesses", lambda *_: next(slownesses))
    assert outcome(in_shared_memory(training, 2)) == expected
    assert 20 <= sum(fused_lengths) / 2 <= 80


@needs_linux
def test_no_worker_fuses_if_one_cannot(tmp_path, fused_lengths, monkeypatch):
    training, compiled_plan = small_job(tmp_path), Executor.compiled_plan

    def only_the_first(executor, examples, into):
        return None if examples.counter[1] else compiled_plan(executor, examples, into)

    monkeypatch.setattr(Executor, "compiled_plan", only_the_first)
    assert outcome(in_shared_memory(training, 2)) == outcome(by_messages(training))
    assert not fused_lengths


@needs_linux
@pytest.mark.parametrize("wishes", [(True, False), (False, True)])
def test_no_worker_fuses_if_one_is_profiled(tmp_path, fused_lengths, monkeypatch, wishes):
    """Processes of one run may differ in their `cluster` keys, and must still meet in step."""
    training, answers = small_job(tmp_path), iter(wishes)
    expected = outcome(by_messages(training))
    monkeypatch.setattr(bursts, "can_fuse", lambda *_: next(answers))
    assert outcome(in_shared_memory(training, 2)) == expected
    assert not fused_lengths


def test_fused_steps_name_the_step_that_is_not_finite(tmp_path, fused_lengths):
    with pytest.raises(RunError, match=r"^step 11: "):
        run_alone(small_job(tmp_path, "overflow"))
    assert fused_lengths == [9]
