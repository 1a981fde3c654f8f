"""What crosses the network, and who computes what."""

from collections import Counter

import numpy as np
import pytest

from singa_py.job import load_job, prepare
from singa_py.step.gradient import with_zeros, without_zeros
from singa_py.step.layout import Layout
from singa_py.step.protocol import HelpReply, Pull, Push, TableRows, TaskParameters
from singa_py.step.shares import split_by_speed
from tests.simulation.jobs import in_mode, outcome, tiny_job, undisturbed
from tests.simulation.world import World, run_alone
from tests.training.harness import write_job

# The second row that it reads depends on the value of the first.
CHASER = """
import numpy as np
from singa_py import graph, nn

def model(batch, scope):
    table = scope.table("rows", (50, 128), nn.Normal(1.0), sparse=True)
    losses = []
    for first in np.asarray(batch["x"])[:, 0].tolist():
        row = graph.embedding(table, np.array([first]))
        value = graph.current_graph().get_value(row)
        second = graph.embedding(table, np.array([int(np.argmax(value)) % 50]))
        losses.append(graph.sum(row * second))
    return losses
"""


def watched(training, layout, **settings):
    world = World(training, layout, **settings).start_all()
    world.is_watched = True
    world.run()
    return world


def crossed(world, kind):
    found = ((*ends, m.header[2], m.arrays) for *ends, m in world.sent)
    return [each for each in found if isinstance(each[2], kind)]


def test_a_machine_sends_one_sum_for_its_workers():
    # Each machine has four processes: the first the servers, and the others four workers.
    world = watched(tiny_job("sparse", "sync", 16), Layout(8, 4), machines=3)
    assert outcome(world.folder) == outcome(undisturbed("sparse", "sync", 16))
    first = [x for x in crossed(world, Push) if x[2].work.number == 0]
    subtrees = Counter((sender.machine, body.subtree) for sender, _, body, _ in first)
    assert subtrees == {(1, (0, 4)): 4, (2, (4, 8)): 4}


def test_late_layers_leave_before_early_ones(tmp_path):
    layers = [{"type": "linear", "units": units} for units in (200, 200, 200, 1)]
    job = {"model": {"layers": layers, "loss": "mse"}, "train": {"batch": 8, "steps": 2}}
    x = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    path = write_job(tmp_path, job | {"updater": {"type": "sgd"}}, train=(x, x[:, 0]))
    training = in_mode(prepare(load_job(path)), "sync")
    world = watched(training, Layout(1, 1), machines=2)
    sizes = [len(arrays[0]) for *_, body, arrays in crossed(world, Push) if not body.work.step]
    assert sizes == [200 * 201 + 201, 200 * 201, 4 * 200]
    assert outcome(world.folder) == outcome(run_alone(training))


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
@pytest.mark.parametrize("size", [128 * 400, 128 * 400 + 77])
def test_only_blocks_of_positive_zeros_are_left_out(dtype, size):
    dense, metrics = np.zeros(size + 1, dtype)[1:], np.ones(2)
    assert len(without_zeros((dense, metrics))[1]) == size % 128
    dense[[127, 128, 5000, 128 * 400 - 1]] = 3
    dense[[900, 2000]] = (-0.0, np.nan) if dtype == np.float32 else (0x8000, 0x7FC0)
    dense[128 * 400 :] = 5
    sent = without_zeros((dense, metrics))
    assert len(sent[1]) == 6 * 128 + size % 128
    assert [x.tobytes() for x in with_zeros(sent)] == [dense.tobytes(), metrics.tobytes()]
    dense[::200] = 1
    assert without_zeros((dense, metrics))[0] is dense


@pytest.mark.parametrize(
    ("layout", "audit"), [(Layout(2, 0), 0), (Layout(4, 1), 0), (Layout(2, 0), 1)]
)
def test_untouched_rows_of_a_dense_embedding_do_not_travel(layout, audit, tmp_path):
    table = {"type": "embedding", "rows": 2000, "units": 48}
    layers = [table, {"type": "flatten"}, {"type": "linear", "units": 1}]
    job = {"model": {"layers": layers, "loss": "mse"}, "train": {"batch": 8, "steps": 3}}
    x = np.random.default_rng(0).integers(2000, size=(24, 2))
    path = write_job(tmp_path, job | {"updater": {"type": "adamw"}}, train=(x, x[:, 0] / 2000))
    training = in_mode(prepare(load_job(path)), "sync", {"audit": audit})
    world = watched(training, layout, machines=2)
    assert outcome(world.folder) == outcome(run_alone(training))
    pushes = [x for x in crossed(world, Push) if x[0].machine != x[1].machine]
    largest = max(sum(array.nbytes for array in arrays) for *_, arrays in pushes)
    assert largest > 4 * 2000 * 24 if audit else 0 < largest < 4 * 2000 * 48 / 20


def test_a_worker_pulls_its_own_rows_a_step_ahead():
    training = tiny_job("sparse", "sync", eval_every=None)
    world = watched(training, Layout(1, 1))
    ids, batches = training.data["train"].columns["x"], training.batches
    wanted = [np.unique(ids[batches.ids(t, 0, batches.size(t))]) for t in range(3)]
    for (*_, pull, (asked,)), rows in zip(crossed(world, Pull), wanted, strict=False):
        assert np.array_equal(asked, rows), pull
    # Of step 2's rows, only those that step 1 changed are sent after its update.
    patch = next(arrays for *_, body, arrays in crossed(world, TableRows) if body.is_patch)
    assert np.array_equal(patch[2], np.intersect1d(*wanted[:2]))
    assert all(not arrays[2].size for *_, arrays in crossed(world, TaskParameters))


@pytest.mark.parametrize("mode", ["sync", "stale", "local"])
def test_rows_that_values_choose_are_fetched_on_the_way(mode, tmp_path):
    (tmp_path / "chaser.py").write_text(CHASER)
    job = {"model": {"python": "chaser.py:model"}, "updater": {"type": "sgd", "lr": 0.1}}
    job |= {"data": {"normalize": "none"}, "train": {"batch": 4, "grain": 2, "steps": 7}}
    data = np.arange(10)[:, None], np.zeros(10, np.int64)
    training = in_mode(prepare(load_job(write_job(tmp_path, job, train=data, test=data))), mode)
    assert outcome(watched(training, Layout(4, 2)).folder) == outcome(run_alone(training))


def test_groups_send_sixteen_bits_and_keep_their_updaters():
    world = watched(tiny_job("dense", "diloco"), Layout(2, 1))
    rounds = [x for x in crossed(world, Push) if not x[2].work.evaluate]
    assert {arrays[0].dtype for *_, arrays in rounds} == {np.dtype(np.uint16)}
    given = [x for x in crossed(world, TaskParameters) if not x[2].task.work.evaluate]
    assert [len(arrays) for *_, arrays in given] == [6, 6, 2, 2, 2, 2]


def test_workers_beyond_the_groups_share_their_grains():
    world = watched(tiny_job("sparse", "diloco"), Layout(4, 1))
    assert outcome(world.folder) == outcome(undisturbed("sparse", "diloco"))
    assert {sender.slot.number for sender, *_ in crossed(world, HelpReply)} == {1, 3}
    assert world.folder.metrics[0]["grains"] == [6, 4, 4, 3]


@pytest.mark.parametrize(
    ("slownesses", "counts"),
    [([1, 1, 1], [3, 3, 2]), ([1, 3], [6, 2]), ([10, 1], [0, 8]), ([1, 1, 2], [4, 3, 1])],
)
def test_spans_end_as_soon_as_they_can(slownesses, counts):
    assert [span.size for span in split_by_speed(8, slownesses)] == counts
