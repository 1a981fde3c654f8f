import numpy as np
import pytest

from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.nn.update import new_marks
from singa_py.optim import schedules, updaters
from singa_py.optim.stopping import EarlyStopping, Standing
from tests.reference import assert_same_bits, normal, run

DECAY = {"weight_decay": 0.1}
CASES = [
    (updaters.Sgd, "SGD", {}),
    (updaters.Sgd, "SGD", {"lr": 0.1, "momentum": 0.9, **DECAY}),
    (updaters.Nesterov, "SGD", {"lr": 0.1, "momentum": 0.8, **DECAY}),
    (updaters.Adam, "Adam", {}),
    (updaters.Adam, "Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, **DECAY}),
    (updaters.AdamW, "AdamW", {}),
    (updaters.AdamW, "AdamW", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, **DECAY}),
    (updaters.Adamax, "Adamax", {}),
    (updaters.Adamax, "Adamax", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, **DECAY}),
    (updaters.Adagrad, "Adagrad", {}),
    (updaters.Adagrad, "Adagrad", {"lr": 0.2, "eps": 1e-2, **DECAY}),
    (updaters.Rmsprop, "RMSprop", {}),
    (updaters.Rmsprop, "RMSprop", {"alpha": 0.8, "eps": 1e-2, "momentum": 0.5, **DECAY}),
    (updaters.Adadelta, "Adadelta", {}),
    (updaters.Adadelta, "Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 1e-3, **DECAY}),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the extra `peers`")


def update(updater, arrays, gradient, step, clip=1.0):
    run(updater.rule, arrays, gradient, np.array(updater.numbers(clip, updater.lr, step + 1)))


@pytest.mark.parametrize(
    ("updater", "unread"),
    [(updaters.AdamW(), True), (updaters.Adam(**DECAY), False), (updaters.Nesterov(), True)],
)
def test_a_table_gets_the_same_update_without_reading_states_that_are_zero(updater, unread):
    weights, marks = normal(1, 30 * 101), new_marks(30 * 101)
    ours = [weights, *(np.zeros_like(weights) for _ in updater.rule.states)]
    plain = [x.copy() for x in ours]
    for step, rows in enumerate([[3], [3, 11, 12], [], [29], [0]]):
        gradient = np.zeros((30, 101), np.float32)
        gradient[rows] = normal(step, len(rows), 101)
        numbers = np.array(updater.numbers(0.5, updater.lr, step + 1))
        run(updater.rule.of_table, ours, gradient.ravel(), numbers, marks)
        update(updater, plain, gradient.ravel(), step, 0.5)
        assert_same_bits(np.stack(ours), np.stack(plain))
    assert marks.any() == unread


@pytest.mark.parametrize("clip_norm", [None, 3.0])
@pytest.mark.parametrize(("kind", "peer_name", "settings"), CASES)
def test_matches_pytorch_on_identical_gradients(torch, kind, peer_name, settings, clip_norm):
    updater, weights = kind(**settings, clip_norm=clip_norm), normal(0, 101)
    arrays = [weights, *(np.zeros_like(weights) for _ in updater.rule.states)]
    theirs = torch.tensor(weights, dtype=torch.float64, requires_grad=True)
    nesterov = {"nesterov": True} if kind is updaters.Nesterov else {}
    peer = getattr(torch.optim, peer_name)([theirs], **settings, **nesterov)
    for step in range(30):
        gradient = normal(step + 1, 101) / (1 + step % 7)
        update(
            updater, arrays, gradient, step, updater.clip_factor(float(np.linalg.norm(gradient)))
        )
        theirs.grad = torch.tensor(gradient, dtype=torch.float64)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_([theirs], clip_norm)
        peer.step()
    np.testing.assert_allclose(weights, theirs.detach(), rtol=2e-6, atol=2e-6)


def test_only_touched_rows_get_decay_and_momentum_even_with_a_zero_gradient():
    updater, ids = updaters.Adam(weight_decay=0.1), np.array([1, 4])
    arrays = [np.abs(normal(seed, 6, 19)) for seed in range(3)]
    expected, gradient = [x.copy() for x in arrays], normal(5, 2, 19) * np.float32([[1], [0]])
    touched = [x[ids].ravel() for x in arrays]
    update(updater, touched, gradient.ravel(), 3)
    update(updater, [x.ravel() for x in arrays], Rows(ids, gradient), 3)
    for ours, before, rows in zip(arrays, expected, touched, strict=True):
        assert (ours[4] != before[4]).all()
        before[ids] = rows.reshape(2, 19)
        assert_same_bits(ours, before)
    with pytest.raises(ValueError, match="cannot work"):
        update(updater, [x.ravel() for x in arrays], Rows(ids + 2, gradient), 3)


@pytest.mark.parametrize("updater", [updaters.Sgd(momentum=0.5), updaters.Adam(betas=(0.5, 0.5))])
def test_state_decays_to_zero_without_passing_through_subnormals(updater):
    arrays = [np.ones(3, np.float32) for _ in range(1 + len(updater.rule.states))]
    for step in range(140):
        update(updater, arrays, np.zeros(3, np.float32), step)
        assert all(s[0] == 0 or s[0] >= np.finfo(np.float32).tiny for s in arrays[1:])
    assert not np.any(arrays[1:])


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize(
    ("kind", "settings", "peer_name", "arguments"),
    [
        (schedules.Constant, {}, "ConstantLR", [1.0]),
        (schedules.Cosine, {"min_lr": 0.01}, "CosineAnnealingLR", [20, 0.01]),
        (schedules.Linear, {"min_lr": 0.05}, "LinearLR", [1.0, 0.1, 20]),
        (schedules.Step, {"step_size": 6}, "StepLR", [6]),
        (schedules.Exponential, {"gamma": 0.9}, "ExponentialLR", [0.9]),
    ],
)
def test_schedules_match_pytorch_after_an_even_warm_up(
    torch, kind, settings, peer_name, arguments, warmup
):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    peer, expected = getattr(torch.optim.lr_scheduler, peer_name)(optimizer, *arguments), []
    for _ in range(20):
        expected += peer.get_last_lr()
        optimizer.step()
        peer.step()
    ours = [kind(**settings, warmup=warmup).rate(0.5, i, 20 + warmup) for i in range(20 + warmup)]
    assert ours == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5][:warmup] + expected, rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, Standing(4, 1.9, 1)),
        ({"min_delta": 0.5}, Standing(2, 2.0, 3)),
        ({"metric": "accuracy"}, Standing(1, 3.0, 4)),
        ({"metric": "accuracy", "goal": "min"}, Standing(4, 1.9, 1)),
    ],
)
def test_early_stopping_counts_the_checks_since_the_best(settings, expected):
    standing = Standing()
    for step, score in enumerate([3.0, 2.0, 2.0, 1.9, float("nan")], start=1):
        standing = EarlyStopping(**settings).judge(standing, step, score)
    assert standing == expected
