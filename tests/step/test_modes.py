"""Each mode against its definition, written out in float64 with no server or tree."""

import numpy as np
import pytest
from msgspec.structs import replace

from singa_py.errors import JobError, RunError
from singa_py.job import load_job, prepare
from singa_py.kernels.indexing.sparse import Rows
from singa_py.server.coordinator import session
from singa_py.step.gradient import NOTHING, Gradient, compress, decompress
from singa_py.step.layout import Layout
from singa_py.step.update import judge
from tests.simulation.folder import Folder
from tests.simulation.jobs import MODELS, MODES, in_mode, outcome, tiny_job, undisturbed
from tests.simulation.world import World, run_alone
from tests.training.harness import EXAMPLE, write_job

STEPS, BATCH, ROWS, LR, CLIP = 13, 6, 30, 0.05, 0.5
IDS = np.random.default_rng(0).integers(0, ROWS, (40, 2))
Y = np.random.default_rng(1).normal(size=40).astype(np.float32)
JOB = {
    "model": {
        "layers": [
            {"type": "embedding", "rows": ROWS, "units": 3, "sparse": True, "lr_scale": 2.0},
            {"type": "flatten"},
            {"type": "linear", "units": 1, "bias": False},
        ],
        "loss": "mse",
    },
    "train": {"batch": BATCH, "grain": 2, "steps": STEPS},
    "updater": {"type": "adam", "lr": LR, "clip_norm": CLIP, "schedule": {"type": "cosine"}},
}
NAMES = ["0.weight", "2.weight"]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return prepare(load_job(write_job(tmp_path_factory.mktemp("modes"), JOB, train=(IDS, Y))))


def to_bfloat16(x):
    """Eight significant bits, with ties to the even."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


class Definition:
    def __init__(self, training):
        self.batches, self.train = training.batches, training.job.train
        self.start = [training.initial_value(name).astype(float) for name in NAMES]

    def gradient(self, weights, batch):
        """Of the summed loss, with the rows that it touches and the number of examples."""
        (table, line), chosen = weights, self.batches.ids(batch, 0, self.batches.size(batch))
        inputs = table[IDS[chosen]].reshape(len(chosen), -1)
        slope = 2 * (inputs @ line.T - Y[chosen, None])
        rows = np.zeros_like(table)
        np.add.at(rows, IDS[chosen], (slope @ line).reshape(-1, 2, 3))
        return [rows, slope.T @ inputs], np.unique(IDS[chosen]), len(chosen)

    def adam(self, weights, state, gradient, step, count):
        sums, touched, examples = gradient
        means = [each / examples for each in sums]
        clip = min(1, CLIP / (np.sqrt(sum((each**2).sum() for each in means)) + 1e-6))
        rate, updated = LR * (1 + np.cos(np.pi * step / STEPS)) / 2, []
        for w, (m, v), g, at, scale in zip(
            weights, state, means, (touched, ...), (2, 1), strict=True
        ):
            m[at] = 0.9 * m[at] + 0.1 * clip * g[at]
            v[at] = 0.999 * v[at] + 0.001 * (clip * g[at]) ** 2
            move = m[at] / (1 - 0.9**count) / (np.sqrt(v[at] / (1 - 0.999**count)) + 1e-8)
            updated.append(w.copy())
            updated[-1][at] -= scale * rate * move
        return updated

    def fresh_state(self):
        return [np.zeros((2, *each.shape)) for each in self.start]

    def in_order(self, order):
        """`order` has each update's batch, and the version that its gradient is of."""
        versions, state = [self.start], self.fresh_state()
        for step, (batch, read) in enumerate(order):
            sums, *rest = self.gradient(versions[read], batch)
            sums = [*map(to_bfloat16, sums)] if self.train.compression else sums
            versions.append(self.adam(versions[-1], state, (sums, *rest), step, step + 1))
        return versions[-1]

    def apart(self):
        groups, period, merge = self.train.groups, self.train.period, self.train.merge
        weights, states = self.start, [self.fresh_state() for _ in range(groups)]
        velocities = [np.zeros_like(each) for each in weights]
        for first in range(0, STEPS, groups * period):
            changes, touched = [], set()
            for group in range(min(groups, STEPS - first)):
                own = weights
                for step in range(first + group, min(STEPS, first + groups * period), groups):
                    gradient = self.gradient(own, step)
                    own = self.adam(own, states[group], gradient, step, step // groups + 1)
                    touched.update(gradient[1])
                change = [new - old for new, old in zip(own, weights, strict=True)]
                changes.append([*map(to_bfloat16, change)] if self.train.compression else change)
            weights = [each.copy() for each in weights]
            for i, at in enumerate((sorted(touched), ...)):
                move = sum(each[i] for each in changes)[at] / (
                    1 if merge == "sum" else len(changes)
                )
                if merge == "nesterov":
                    velocities[i][at] = 0.9 * velocities[i][at] + move
                    move = 0.7 * (move + 0.9 * velocities[i][at])
                weights[i][at] += move
        return weights


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_computes_its_definition(mode, training):
    training = in_mode(training, mode)
    world = World(training, Layout(3, 2), seed=1).start_all()
    world.run()
    train, definition = training.job.train, Definition(training)
    if train.mode == "local":
        expected = definition.apart()
    elif train.mode == "async":
        order = [(batch, read) for _, batch, _, read in world.folder.trail]
        assert any(read < step for step, (_, read) in enumerate(order))
        expected = definition.in_order(order)
    else:
        expected = definition.in_order(
            (t, max(0, t - (train.staleness or 0))) for t in range(STEPS)
        )
    for name, values in zip(NAMES, expected, strict=True):
        np.testing.assert_allclose(world.folder.tensors[name], values, atol=2e-5, rtol=0)


def test_groups_average_their_running_statistics(tmp_path):
    layers = [{"type": "batch_norm"}, {"type": "linear", "units": 1}]
    job = JOB | {"data": {"normalize": "none"}, "model": {"layers": layers, "loss": "mse"}}
    job["train"] = {"batch": 4, "grain": 4, "steps": 6, "shuffle": False}
    x = np.arange(24, dtype=np.float32)[:, None] ** 2
    training = prepare(load_job(write_job(tmp_path, job, train=(x, Y[:24]))))
    means = x.reshape(6, 4).mean(axis=1)
    expected = np.mean(0.1 * means[3:] + 0.09 * means[:3])
    assert run_alone(in_mode(training, "local")).tensors["0.running_mean"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("mode", ["sync", "stale", "local", "diloco"])
def test_a_checkpoint_holds_all_the_state(model, mode):
    training = tiny_job(model, mode)
    stopped = run_alone(training, stop_at=4)
    assert stopped.result is None and 4 <= stopped.checkpoints[-1].step < training.steps
    World(training, Layout(2, 3), folder=stopped).start_all().run()
    assert outcome(stopped) == outcome(undisturbed(model, mode))


@pytest.mark.parametrize("mode", ["sync", "stale", "local"])
def test_early_stopping_keeps_the_best_rows_through_a_resume(mode):
    rule = {"every": 1, "patience": 20, "goal": "max"}  # a rising loss is "best", and comes early
    training = tiny_job("sparse", mode, early_stopping=rule)
    folder = run_alone(training, stop_at=6)
    World(training, Layout(2, 2), folder=folder).start_all().run()
    assert outcome(folder) == outcome(run_alone(training))
    best = folder.result["best_step"]
    assert best < training.steps

    then = run_alone(tiny_job("sparse", mode), stop_at=best).checkpoints
    table = training.initial_value("0.weight").copy()
    for ids, rows in (checkpoint.rows["model/0.weight"] for checkpoint in then):
        table[ids] = rows
    assert np.array_equal(folder.tensors["0.weight"], table)
    assert np.array_equal(folder.tensors["4.weight"], then[-1].tensors["model/4.weight"])


def test_a_checkpoint_holds_only_the_rows_that_changed(training):
    folder = run_alone(in_mode(training, "sync", checkpoint_every=1))
    for step, checkpoint in enumerate(folder.checkpoints):
        touched = np.unique(IDS[training.batches.ids(step, 0, training.batches.size(step))])
        assert len(checkpoint.rows) == 3
        assert all(np.array_equal(ids, touched) for ids, _ in checkpoint.rows.values())


def test_a_replay_needs_the_order():
    with pytest.raises(RunError, match="not recorded from step 1 on"):
        run_alone(tiny_job("dense", "async"), Folder(), replay=True)


@pytest.mark.parametrize("mode", ["sync", "stale", "hogwild"])
def test_a_step_that_is_not_finite_stops_the_run_or_is_skipped(mode, tmp_path):
    y = Y.copy()
    y[13] = 3e38  # in the third batch, and the tenth
    job = JOB | {"train": JOB["train"] | {"shuffle": False}}
    training = prepare(load_job(write_job(tmp_path, job, train=(IDS, y))))
    with pytest.raises(RunError, match="step 3: the loss is infinite"):
        run_alone(in_mode(training, mode))
    training = in_mode(training, mode, on_nonfinite="skip", checkpoint_every=1)
    alone, world = run_alone(training), World(training, Layout(3, 2)).start_all()
    world.run()
    assert alone.result == world.folder.result
    assert all(np.isfinite(tensor).all() for tensor in alone.tensors.values())
    assert ["skipped" in fault for fault in alone.faults] == [True, True]
    if mode == "sync":
        before, after = (alone.checkpoints[step].tensors for step in (1, 2))
        assert all(np.array_equal(before[name], after[name]) for name in before)
        assert not len(alone.checkpoints[2].rows["model/0.weight"][0])


def test_a_skipped_merge_leaves_workers_and_servers_with_one_state(monkeypatch):
    def skip_first_merge(training, step, *rest):
        return replace(judge(training, step, *rest), is_skipped=step == 2)

    monkeypatch.setattr(session, "judge", skip_first_merge)
    training = tiny_job("dense", "local", period=1)
    assert run_alone(training, run_alone(training, stop_at=3)).result == run_alone(training).result


def test_bfloat16_rounds_to_the_nearest_even_and_keeps_nan():
    bits = np.random.default_rng(2).integers(0x0080_0000, 0x7F00_0000, 1000).astype(np.uint32)
    bits[:100] = bits[:100] & 0xFFFF_0000 | 0x8000
    x = np.concatenate([bits.view(np.float32), -bits.view(np.float32)])
    odd = np.array([0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001, 0x7F80_0000], np.uint32).view(np.float32)
    narrow = compress(Gradient(x, NOTHING, [Rows(np.arange(4), odd[:, None])]))
    assert narrow.dense.nbytes == x.nbytes // 2
    dense, _, ((_, rows),) = decompress(narrow)
    assert np.array_equal(dense, to_bfloat16(x.astype(float)))
    assert np.array_equal(rows.ravel(), [np.nan] * 3 + [np.inf], equal_nan=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["mode=stale"], 'train.staleness: missing. Mode "stale" needs it'),
        (["mode=local", "groups=2"], "train.period: missing"),
        (["groups=2"], 'is not for mode "sync". Remove it, or set train.mode = "local" or "async"'),
        (["compression=bfloat16"], 'is not for mode "sync"'),
        (["mode=local", "groups=2", "period=2", "outer_lr=1"], 'needs train.merge = "nesterov"'),
    ],
)
def test_keys_of_another_mode_are_refused(keys, message):
    with pytest.raises(JobError, match=message):
        load_job(EXAMPLE, [f"train.{key}" for key in keys])
