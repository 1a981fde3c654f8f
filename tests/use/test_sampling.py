import numpy as np
import pytest

import singa_py
from singa_py.use.sampling import _best_first, draw
from tests.use.runs import command, linear, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A text in which the next character depends on the two before it."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text("aabbé\n" * 41, encoding="utf-8")
    data = {"train": str(folder / "text.txt"), "format": "text", "context": 4, "holdout": 0.2}
    layers = [{"type": "embedding", "units": 8}, {"type": "gru", "units": 16}, linear(5)]
    result = train(folder / "run", data, {"layers": layers, "loss": "cross_entropy"}, steps=60)
    return folder, result


def test_it_goes_on_from_a_short_a_long_or_no_prompt(trained):
    run = singa_py.load(trained[0] / "run")
    for prompt in ("", "aa", "aabbé\naab"):
        assert run.sample(prompt, length=9, temperature=0) == ("aabbé\n" * 3)[: len(prompt) + 9]


def test_the_seed_decides_the_text(trained, capfd):
    folder = trained[0] / "run"
    run = singa_py.load(folder)
    texts = [run.sample("a", length=30, temperature=50, seed=seed) for seed in (1, 2)]
    assert texts[0] != texts[1]
    flags = "--prompt", "a", "--length", 30, "--temperature", 50, "--seed", 1
    assert command(capfd, "sample", folder, *flags) == (0, texts[0] + "\n", "")
    assert run.sample(length=6, temperature=50, top_k=1) == "aabbé\n"


def test_text_is_evaluated_as_in_training(trained):
    folder, result = trained
    run = singa_py.load(folder / "run")
    assert run.classes == ["\n", "a", "b", "é", "(unused 4)"]
    assert run.evaluate().items() >= result["test"].items()
    assert np.sum(run.evaluate(folder / "text.txt")["confusion"]) == 6 * 41 - 1
    (folder / "other.txt").write_text("aa\nabz")
    with pytest.raises(singa_py.JobError, match="line 2: training never saw the character 'z'"):
        run.evaluate(folder / "other.txt")


@pytest.mark.parametrize(
    "flag", ["--prompt=z", "--length=-1", "--temperature=nan", "--top-k=0", "--seed=-1"]
)
def test_bad_flags(trained, capfd, flag):
    status, _, errors = command(capfd, "sample", trained[0] / "run", flag)
    assert status == 2
    assert flag[2:].partition("=")[0] in errors


@pytest.mark.parametrize(
    ("temperature", "top_k", "counts"),
    [
        (1, None, [10, 40, 20]),
        (0.5, None, [3, 53, 14]),
        (1, 2, [0, 47, 23]),
        (1e-320, 9, [0, 70, 0]),
    ],
)
def test_draws_follow_the_softmax(temperature, top_k, counts):
    scores = np.log(np.float32([1, 4, 2]))
    drawn = [draw(scores, temperature, top_k, (i + 0.5) / 70) for i in range(70)]
    assert np.bincount(drawn, minlength=3).tolist() == counts


def test_ids_are_ranked_as_by_a_stable_sort():
    usual = np.random.default_rng(0).normal(size=500).round(1)
    scores = np.float32([np.nan, -0.0, 0.0, *usual, np.inf, 1e-45, -1e-45, -0.0, -3e38])
    assert _best_first(scores).tolist() == np.argsort(-scores, kind="stable").tolist()
