import numpy as np
import pytest

from singa_py.optim.schedules import Cosine
from singa_py.optim.updaters import Adagrad, Adam, Sgd
from tests.reference import normal

CASES = [
    (Sgd, "SGD", {}),
    (Sgd, "SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    (Adam, "Adam", {}),
    (Adam, "Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (Adagrad, "Adagrad", {}),
    (Adagrad, "Adagrad", {"lr": 0.2, "eps": 1e-2, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("clip_norm", [None, 3.0])
@pytest.mark.parametrize(("kind", "peer_name", "settings"), CASES)
def test_matches_pytorch_on_identical_gradients(kind, peer_name, settings, clip_norm):
    torch = pytest.importorskip("torch", reason="needs the extra `peers`")
    updater, weights = kind(**settings, clip_norm=clip_norm, schedule=Cosine()), normal(0, 101)
    state = {name: np.zeros_like(weights) for name in updater.state_names}
    theirs = torch.tensor(weights, dtype=torch.float64, requires_grad=True)
    peer = getattr(torch.optim, peer_name)([theirs], **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 30)
    for step in range(30):
        gradient = normal(step + 1, 101) / (1 + step % 7)
        clip = updater.clip_factor(float(np.linalg.norm(gradient)))
        rate = updater.schedule.rate(updater.lr, step, 30)
        assert rate == pytest.approx(schedule.get_last_lr()[0], rel=1e-9)
        updater.update(weights, gradient, state, clip, rate, step)
        theirs.grad = torch.tensor(gradient, dtype=torch.float64)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_([theirs], clip_norm)
        peer.step()
        schedule.step()
    np.testing.assert_allclose(weights, theirs.detach(), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("updater", [Sgd(momentum=0.5), Adam(betas=(0.5, 0.5))])
def test_state_decays_to_zero_without_passing_through_subnormals(updater):
    weights, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    state = {name: np.ones(3, np.float32) for name in updater.state_names}
    for step in range(140):
        updater.update(weights, zeros, state, 1.0, 0.01, step)
        assert all(s[0] == 0 or s[0] >= np.finfo(np.float32).tiny for s in state.values())
    assert not any(s.any() for s in state.values())
