"""A run on a table speaks the table's own names, labels and units."""

import csv
import json
import math

import numpy as np
import pytest

import singa_py
from tests.use.runs import command, linear, train

TOWNS = {"Oslo": 0, "Rome": 4000, "Bern": 9000}
ROWS = [(20 + i % 50, town) for i in range(90) for town in TOWNS]
PRICES = [50_000 + 300 * size + TOWNS[town] for size, town in ROWS]


def trained_on(folder, targets, units, loss):
    lines = [f"{t};{size},0;{town}\n" for t, (size, town) in zip(targets, ROWS, strict=True)]
    (folder / "flats.csv").write_text("price;size;town\n" + "".join(lines))
    data = {"train": str(folder / "flats.csv"), "target": "price", "holdout": 0.2, "missing": ["?"]}
    train(folder / "run", data, {"layers": [linear(units)], "loss": loss}, steps=100)
    return folder


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    return trained_on(tmp_path_factory.mktemp("prices"), PRICES, 1, "mse")


def test_errors_are_in_the_targets_units(prices):
    run = singa_py.load(prices / "run")
    errors = run.predict(prices / "flats.csv").values - PRICES
    found = run.evaluate(prices / "flats.csv")
    assert run.classes is None
    assert found["mae"] == pytest.approx(np.abs(errors).mean(), abs=0.01)
    assert found["rmse"] == pytest.approx(math.sqrt((errors**2).mean()), abs=0.01)
    assert found["rmse"] < 500
    assert [pair[0] for pair in found["pairs"]] == pytest.approx(PRICES)

    result = json.loads((prices / "run" / "result.json").read_text())["test"]
    logged = json.loads((prices / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert run.evaluate().items() >= result.items() == logged["test"].items()
    unit = result["rmse"] / math.sqrt(result["loss"])
    assert logged["rmse"] == pytest.approx(math.sqrt(logged["loss"]) * unit)


def test_data_in_memory_gives_the_files_bits(prices):
    run, (sizes, towns) = singa_py.load(prices / "run"), zip(*ROWS, strict=True)
    expected = run.predict(prices / "flats.csv").values.tolist()
    for data in ({"town": towns, "size": np.array(sizes)}, ROWS, np.array(ROWS)):
        assert run.predict(data).values.tolist() == expected
    columns = {"town": towns, "size": sizes, "price": PRICES}
    assert run.evaluate(columns) == run.evaluate(prices / "flats.csv")
    gaps = run.predict({"town": ["Oslo"] * 4, "size": ["?", None, math.nan, 20]}).values
    assert gaps[0] == gaps[1] == gaps[2] != gaps[3] == expected[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"size": [1]}, "'town'"),
        ({"size": [1, "big"], "town": ["Oslo"] * 2}, "row 2.*big"),
        ({"size": [1, 2], "town": ["Oslo"]}, "lengths"),
        ({"size": [1], "town": "Oslo"}, "one value"),
        ([1, 2], r"shape \(2,\)"),
    ],
)
def test_bad_columns(prices, data, message):
    with pytest.raises(singa_py.JobError, match=f"^data: in memory: .*{message}"):
        singa_py.load(prices / "run").predict(data)


@pytest.mark.parametrize(("units", "loss"), [(2, "cross_entropy"), (1, "binary_cross_entropy")])
def test_new_rows_without_the_target(tmp_path, capfd, units, loss):
    trained_on(tmp_path, [">50K" if size > 40 else "<=50K" for size, _ in ROWS], units, loss)
    (tmp_path / "flats.csv").unlink()
    new, out = tmp_path / "new.csv", tmp_path / "out.csv"
    new.write_text("town,size\nRome,69\nLima,20\nOslo,21\n")
    status, printed, _ = command(capfd, "predict", tmp_path / "run", new, "-o", out)
    header, *rows = csv.reader(out.read_text().splitlines())
    assert (status, header) == (0, ["prediction", "probability_<=50K", "probability_>50K"])
    assert [row[0] for row in rows] == [">50K", "<=50K", "<=50K"]
    assert [float(row[1]) + float(row[2]) for row in rows] == pytest.approx([1] * 3)
    assert float(rows[0][2]) > 0.5
    assert "1 " in printed and "town" in printed


def test_the_output_of_a_model_in_python_scores_the_tables_classes(tmp_path):
    lines = [f"{size},{'large' if size > 40 else 'small'}\n" for size, _ in ROWS]
    (tmp_path / "flats.csv").write_text("size,kind\n" + "".join(lines))
    (tmp_path / "model.py").write_text(
        "from singa_py import graph as g, nn\n"
        "def model(batch, scope):\n"
        "    scores = nn.Linear(2, name='out')(scope, scope.input('x'))\n"
        "    return {'loss': g.cross_entropy(scores, scope.ids('y')), 'output': scores}\n"
    )
    data = {"train": str(tmp_path / "flats.csv"), "holdout": 0.2}
    model = {"python": f"{tmp_path}/model.py:model", "static": True}
    result = train(tmp_path / "run", data, model, steps=50)
    run = singa_py.load(tmp_path / "run")
    assert run.predict({"size": [20, 69]}).values.tolist() == ["small", "large"]
    assert run.evaluate().items() >= (result["test"] | {"auc": 1}).items()
