import csv
import json

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py.use import output
from tests.use.runs import command, linear, train


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture(scope="module")
def signs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    (folder / "signs").write_text("+1 1:1\n-1 2:1\n-1 2:1 3:1\n" * 100)
    model = {"layers": [linear(2)], "loss": "cross_entropy"}
    train(folder / "run", {"train": str(folder / "signs"), "holdout": 0.1}, model, steps=30)
    return folder


def test_labels_come_out_as_written_in_order(signs, tmp_path, capfd):
    out = tmp_path / "out.csv"
    done = command(capfd, "predict", signs / "run", signs / "signs", "-o", out)
    assert done == (0, f"wrote 300 row(s) to {out}\n", "")
    header, *rows = rows_of(out)
    assert header == ["prediction", "probability_-1", "probability_+1"]
    assert [row[0] for row in rows] == ["+1", "-1", "-1"] * 100
    chances = singa_py.load(signs / "run").predict(signs / "signs").probabilities
    assert (np.float32([row[1:] for row in rows]) == chances).all()
    assert list(tmp_path.iterdir()) == [out]


def test_eval_prints_what_training_did(signs, capfd):
    result = json.loads((signs / "run" / "result.json").read_text())["test"]
    assert json.loads(command(capfd, "eval", signs / "run", "--json")[1]).items() >= result.items()
    printed = command(capfd, "eval", signs / "run")[1].split()
    guessed = json.loads((signs / "run" / "result.json").read_text())["baseline"]["test"]
    assert " ".join(printed[:12]) == (
        f"loss {result['loss']:.4f} guessing {guessed['loss']:.4f} "
        f"accuracy 1.0000 guessing {guessed['accuracy']:.4f} auc 1.0000 guessing 0.5000"
    )
    assert printed[printed.index("examples") + 1] == "30"


def test_labels_in_memory_are_the_users(signs):
    run, x = singa_py.load(signs / "run"), [[1, 0, 0], [0, 1, 0]]
    assert run.evaluate({"x": x, "y": ["+1", "-1"]})["accuracy"] == 1
    assert run.evaluate({"x": x, "y": [1, 1]})["confusion"] == [[0, 0], [1, 1]]
    with pytest.raises(singa_py.JobError, match="row 1: training never saw the label 0"):
        run.evaluate({"x": x, "y": [1, 0]})


@pytest.mark.parametrize(("name", "is_said"), [("p.XLSX", True), ("p.csv", False)])
def test_a_name_that_promises_another_format_gets_a_remark(signs, tmp_path, capfd, name, is_said):
    said = command(capfd, "predict", signs / "run", signs / "signs", "-o", tmp_path / name)[1]
    assert ("writes only CSV" in said) == is_said


def test_it_never_writes_over_its_input_or_the_run(signs, tmp_path, capfd):
    (tmp_path / "link.csv").symlink_to(signs / "signs")
    before = {path: path.read_bytes() for path in signs.rglob("*") if path.is_file()}
    for out, message in [
        (signs / "signs", "among the data"),
        (tmp_path / "link.csv", "among the data"),
        (signs / "run" / "model.json", "part of the run"),
        (tmp_path, "not a regular file"),
        (tmp_path / "absent" / "out.csv", "Cannot write"),
    ]:
        status, _, errors = command(capfd, "predict", signs / "run", signs / "sig*", "-o", out)
        assert (status, message in errors) == (2, True)
    assert before == {path: path.read_bytes() for path in before}


def test_a_failure_part_way_leaves_the_old_file(signs, tmp_path, capfd):
    (tmp_path / "huge").write_text("+1 1:1\n" * 299 + "+1 1:3e38 2:-3e38 3:-3e38\n")
    (out := tmp_path / "out.csv").write_text("old")
    status, _, errors = command(capfd, "predict", signs / "run", tmp_path / "huge", "-o", out)
    assert (status, out.read_text()) == (2, "old")
    assert "line 300: the model's output is not finite" in errors
    assert len(list(tmp_path.iterdir())) == 2


def test_pictures_are_named_and_formulas_stay_text(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for label, shade in (("=1+1", 0), ('a,"b"', 255)):
        (tmp_path / "@shots" / label).mkdir(parents=True)
        Image.new("L", (2, 2), shade).save(f"@shots/{label}/0.png")
    model = {"layers": [{"type": "flatten"}, linear(2)], "loss": "cross_entropy"}
    train("run", {"train": "@shots"}, model, steps=20)
    assert command(capfd, "predict", "run", "@shots", "-o", "out.csv")[0] == 0
    assert [row[:2] for row in rows_of(tmp_path / "out.csv")] == [
        ["file", "prediction"],
        ["'@shots/=1+1/0.png", "'=1+1"],
        ['\'@shots/a,"b"/0.png', 'a,"b"'],
    ]


def test_what_counts_as_a_formula():
    for cell in ("-1", "+1", "-1.5e-07", "-0,5", "<=50K", ">50K", "-", "A+", "a=b", ""):
        assert output.as_text(cell) == cell
    for cell in ("=A1", "+A1", "-1+A1", "@SUM(1)", " =A1", "\t1", "\r1", "-1\n=A1", "\uff1dA1"):
        assert output.as_text(cell) == f"'{cell}"
