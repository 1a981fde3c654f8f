"""The example Tree-LSTM, through the trainer, against the same model in PyTorch."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import singa_py
from singa_py.configs import tree_lstm

JOB = Path(tree_lstm.__file__).with_name("sst-tree-lstm.toml")
TREES = """\
(3 (2 A) (4 (4 (3 very) (4 fine)) (2 film)))
(1 (1 (2 a) (0 dull)) (2 (2 8\N{NO-BREAK SPACE}1/2) (2 (2 film) (2 .))))
(2 film)
(0 (0 (0 (1 very) (0 dull)) (2 .)) (0 dull))
"""


@pytest.fixture
def root(tmp_path):
    for name, text in [("train", TREES), ("dev", "(3 (2 unheard) (4 Fine))\n"), ("test", TREES)]:
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    return tmp_path


def test_words_are_numbered_by_the_training_set(root):
    data = tree_lstm.load(root)
    assert data["facts"] == {"words": 8}
    assert data["train"]["tree"][0] == (3, (2, 1), (4, (4, (3, 2), (4, 3)), (2, 4)))
    assert data["validation"]["tree"] == [(3, (2, 0), (4, 3))]


def unfused(state):
    """PyTorch's one product a node, cut into the example's layers. The size is 6."""
    state = dict(state)
    cuts = {"leaf": {"memory": 6, "output": 6}, "branch": {"update": 6, "output": 6, "keep": 18}}
    for layer, rows in cuts.items():
        for kind in ("weight", "bias"):
            parts = state.pop(f"{layer}.{kind}").split(list(rows.values()))
            state |= {f"{layer}.{name}.{kind}": x for name, x in zip(rows, parts, strict=True)}
    return state


def test_loss_and_gradients_are_pytorchs(root):
    torch = pytest.importorskip("torch", reason="PyTorch is the reference")
    from benchmarks.peers.torch_tree_lstm import TreeLstm

    torch.manual_seed(0)
    peer, trees = TreeLstm(8, 6, 0.0), tree_lstm.load(root)["train"]["tree"]
    torch.nn.init.normal_(peer.words.weight)
    before = unfused(peer.state_dict())
    save_file({name: x.numpy() for name, x in before.items()}, root / "start.safetensors")
    job = {
        "data": {"python": f"{tree_lstm.__file__}:load", "root": str(root)},
        "model": {
            "python": f"{tree_lstm.__file__}:model",
            "options": {"size": 6, "dropout": 0.0},
            "init_from": str(root / "start.safetensors"),
        },
        "train": {"steps": 1, "batch": 4, "grain": 3},
        "updater": {"type": "sgd", "lr": 1.0},
    }
    result = singa_py.train(job, root / "run")
    after = load_file(root / "run" / "model.safetensors")
    peer(trees).backward()
    torch.optim.SGD(peer.parameters(), lr=1.0).step()
    assert after.keys() == before.keys()
    for name, x in unfused(peer.state_dict()).items():
        np.testing.assert_allclose(after[name], x, atol=2e-6)
    assert result["test"]["loss"] == pytest.approx(peer(trees).item(), rel=1e-5)


def test_the_job_gives_one_digest_on_any_workers(root):
    job = tomllib.loads(JOB.read_text())
    job["data"] |= {"python": f"{tree_lstm.__file__}:load", "root": str(root)}
    job["model"]["python"] = f"{tree_lstm.__file__}:model"
    job["train"] |= {"batch": 4, "grain": 2}
    local = singa_py.train(job, root / "local")
    assert singa_py.train(job, root / "spread", workers=2)["digest"] == local["digest"]
