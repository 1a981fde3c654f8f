"""Layers that do not fit each other or the data, text as data, and `check` and `graph`."""

import subprocess
import sys

import numpy as np
import pytest

from singa_py import JobError
from singa_py.job import load_job, prepare
from singa_py.step.footprint import Load
from singa_py.step.memory import fitted
from tests.training.harness import write_job

IDS, LABELS = np.array([[0, 3], [7, 1]]), np.array([0, 1])
EMBED, FLAT = {"type": "embedding", "units": 2}, {"type": "flatten"}
LINEAR = {"type": "linear", "units": 2}


def job_file(folder, layers, x=IDS, y=LABELS, loss="cross_entropy", **data):
    job = {
        "data": data,
        "model": {"layers": layers, "loss": loss},
        "train": {"batch": 2, "steps": 1},
        "updater": {"type": "sgd"},
    }
    return write_job(folder, job, **({} if "train" in data else {"train": (x, y)}))


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([EMBED | {"rows": 5}, FLAT, LINEAR], {}, r"x\.npy: row 1: the id 7 is past .* rows = 8"),
        ([EMBED, FLAT, LINEAR], {"x": -IDS}, "row 0: the id -3 is negative"),
        (
            [EMBED, FLAT, LINEAR],
            {"x": IDS / 2},
            r"row 0: an embedding takes whole numbers.* not 1\.5",
        ),
        ([EMBED, FLAT, LINEAR], {"x": IDS * 2.0**24}, "row 0: .* Store the ids as integers"),
        ([LINEAR, EMBED], {}, r"layers\[1\]: embedding takes a column of ids"),
        ([EMBED, LINEAR], {}, r"ends with shape \(2, 2\), but has 1 target.*flatten"),
        (
            [LINEAR | {"name": "first"}, LINEAR | {"inputs": ["frist"]}],
            {},
            r"layers\[1\]: .*nearest is 'first'",
        ),
        ([LINEAR, LINEAR | {"inputs": ["x"]}], {}, r"layers\[0\]: no later layer has '0'"),
        ([LINEAR, LINEAR | {"inputs": ["x", "0"]}], {}, "linear cannot take 2 inputs"),
        ([LINEAR, {"type": "add"}], {}, "two or more `inputs`"),
        ([LINEAR | {"name": "x"}], {}, "also named 'x'"),
        ([LINEAR, LINEAR | {"tie": "0", "units": 3}], {}, r"has shape \(2, 2\), not \(3, 2\)"),
        ([LINEAR, LINEAR | {"tie": "0", "lr_scale": 2}], {}, "where it is first used"),
        (
            [EMBED | {"units": 3}],
            {"loss": "mse", "y": np.zeros((2, 3, 2))},
            "Store them in that shape",
        ),
        ([{"type": "relu"}, LINEAR | {"tie": "0"}], {}, "no tensor in common"),
        ([LINEAR, {"type": "lstm", "units": 2}], {}, r"layers\[1\]: lstm of \(2,\)"),
        ([LINEAR | {"frozen": True}], {}, "nothing to train"),
        ([LINEAR | {"units": 2**30}] * 2, {}, "training needs at least"),
        ([LINEAR], {"y": np.array([0, -100])}, "the label -100 is out of range"),
        (
            [LINEAR],
            {"loss": {"type": "cross_entropy", "class_weights": [1]}},
            "1 weights, for 2 classes",
        ),
        (
            [LINEAR],
            {"loss": "binary_cross_entropy", "y": IDS},
            "row 0: the target 3 is not from 0 to 1",
        ),
        ([LINEAR], {"loss": "crossentropy"}, 'Did you mean "cross_entropy"'),
    ],
)
def test_misfits_name_the_place_and_the_cure(tmp_path, layers, options, message):
    with pytest.raises(JobError, match=message):
        job = load_job(job_file(tmp_path, layers, **options))
        fitted(prepare(job), Load.whole(job))


def test_ids_past_the_precision_of_floats_stay_exact(tmp_path):
    layers = [EMBED | {"sparse": True, "units": 1}, FLAT, LINEAR]
    training = prepare(load_job(job_file(tmp_path, layers, x=IDS + 2**24)))
    assert training.data["train"].columns["x"].tolist() == (IDS + 2**24).tolist()
    assert training.model.declarations["0.weight"].shape == (2**24 + 8, 1)


def test_sequences_are_scaled_by_feature(tmp_path):
    x = np.float32([[[0, 10], [2, 10]], [[0, 30], [2, 30]]])
    training = prepare(
        load_job(job_file(tmp_path, [{"type": "gru", "units": 2, "last": True}], x=x))
    )
    shift, scale = training.data["train"].scaling.spread((2, 2))
    assert (shift.tolist(), scale.tolist()) == ([1, 20, 1, 20], [1, 10, 1, 10])


def text_job(folder, content, units=7, **data):
    (folder / "a.txt").write_bytes(content)
    data = {"train": "a.txt", "format": "text", "context": 3, "holdout": 0.5} | data
    return load_job(job_file(folder, [EMBED, LINEAR | {"units": units}], **data))


@pytest.mark.parametrize("content", ["abcé\nzabca\nb", "\ufeffabcé\r\nzabca\r\nb"])
def test_text_trains_on_every_window_and_tests_each_character_once(tmp_path, content):
    training = prepare(text_job(tmp_path, content.encode()))
    vocabulary = training.facts["vocabulary"]
    assert vocabulary == "\nabczé"

    def spelled(split, column):
        rows = training.data[split].columns[column]
        return ["".join(vocabulary[i] for i in row if i >= 0) for row in rows]

    assert spelled("train", "x") == ["abc", "bcé", "cé\n"]
    assert spelled("train", "y") == ["bcé", "cé\n", "é\nz"]
    assert spelled("test", "y") == ["bca", "\nb"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"abcd", {}, r"a\.txt: 2 character\(s\) are too few"),
        (b"abcdefg\xff", {}, "not UTF-8"),
        (b"abcdefgh", {}, "linear layer of 8 units"),
        (b"", {}, "leaves none"),
    ],
)
def test_bad_text(tmp_path, content, options, message):
    with pytest.raises(JobError, match=message):
        prepare(text_job(tmp_path, content, **options))


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "singa_py", *arguments], capture_output=True, text=True
    )


def test_check_prints_each_layer_and_graph_writes_dot(tmp_path):
    job = job_file(
        tmp_path, [EMBED | {"units": 5}, {"type": "lstm", "units": 3, "last": True}, LINEAR]
    )
    lines = [" ".join(line.split()) for line in command("check", job).stdout.splitlines()]
    assert lines[1:4] == [
        "0 embedding (2, 5) 40 0 embedding",
        "1 lstm (3,) 120 192 lstm, index",  # 2 times x 4 gates x 3 units x (5 + 3) inputs
        "2 linear (2,) 8 6 linear",
    ]
    assert "total 168 198" in lines
    dot = command("graph", job).stdout
    assert dot.startswith("digraph") and 'label="v5 = lstm(v0, v1, v2, v3, v4)"' in dot
    refused = command("check", job, "--set", "model.layers.2.units=1")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "the label 1 is out of range" in refused.stderr
