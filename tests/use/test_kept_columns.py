"""`predict --keep`."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from tests.use.runs import command, linear, train

IDS = ["007", "1.50", "", "NA", ' a, "b"\nc', "-3", "12345678901234567890"]
SIZES = [0, 9, 1, 8, 2, 7, 3]
LABELS = ["big" if size > 4 else "small" for size in SIZES]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    rows = [[f"row {i}", i % 10, "big" if i % 10 > 4 else "small"] for i in range(100)]
    table = write_csv(folder / "t.csv", [["name", "size", "kind"], *rows])
    model = {"layers": [linear(2)], "loss": "cross_entropy"}
    train(folder / "run", {"train": str(table), "target": "kind"}, model, steps=60)
    return folder / "run"


@pytest.fixture
def predict(run, tmp_path, capfd):
    def predict(files, *keep):
        flags = [word for name in keep for word in ("--keep", name)]
        out = tmp_path / "out.csv"
        status, said, errors = command(capfd, "predict", run, *files, "-o", out, *flags)
        if status:
            assert status == 2 and not out.exists()
            return errors, None
        with out.open(newline="") as file:
            return said, list(csv.reader(file))

    return predict


def test_cells_stay_as_written_beside_their_predictions_in_any_format(predict, tmp_path):
    rows = list(zip(IDS, SIZES, strict=True))
    files = [
        write_csv(tmp_path / "a.csv", [["code", "size"], *rows[:3], [], ["", ""], *rows[3:]]),
        write_csv(tmp_path / "b.csv", [["Size", "Code"], *(r[::-1] for r in rows)], delimiter=";"),
        tmp_path / "c.jsonl",
        tmp_path / "d.parquet",
    ]
    files[2].write_text("".join(json.dumps({"code": c, "size": s}) + "\n\n" for c, s in rows))
    pyarrow.parquet.write_table(pa.table({"code": IDS, "size": SIZES}), files[3])
    _, (header, *found) = predict(files, "code", "1", "code")
    assert header == ["code", "size", "prediction", "probability_big", "probability_small"]
    expected = [[*row] for row in zip(IDS, map(str, SIZES), LABELS, strict=True)]
    assert [row[:3] for row in found] == expected * 4
    assert [row[2:] for row in found] == predict(files)[1][1:]


def test_workbooks_json_arrays_and_arff(predict, tmp_path):
    openpyxl = pytest.importorskip("openpyxl", reason="it writes the workbook")
    rows, book = [("007", 9), ("a b", 0), (12, 8)], openpyxl.Workbook()
    for row in [("code", "size"), *rows]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "b.json").write_text(json.dumps([{"code": c, "size": s} for c, s in rows]))
    lines = ["@relation r", "@attribute code string", "@attribute size numeric", "@data"]
    (tmp_path / "c.arff").write_text("\n".join([*lines, *(f"{c!r},{s}" for c, s in rows)]))
    found = predict([tmp_path / name for name in ("a.xlsx", "b.json", "c.arff")], "code")[1]
    assert [row[:2] for row in found[1:]] == [["007", "big"], ["a b", "small"], ["12", "big"]] * 3


def test_pictures_that_a_table_lists(tmp_path, capfd):
    rows = [[f"{n}.png", f"00{n}", "ab"[n % 2]] for n in (3, 1, 2, 0)]
    for name, *_ in rows:
        Image.new("L", (2, 2), 50 * int(name[0])).save(tmp_path / name)
    table = write_csv(tmp_path / "t.csv", [["file", "code", "kind"], *rows])
    data = {"train": str(table), "format": "picture_table", "pictures": "file", "target": "kind"}
    model = {"layers": [{"type": "flatten"}, linear(2)], "loss": "cross_entropy"}
    train(tmp_path / "run", data, model, steps=1)
    flags = ["--keep", "code", "--keep", "file", "-o", tmp_path / "out.csv"]
    assert command(capfd, "predict", tmp_path / "run", table, *flags)[0] == 0
    header, *found = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:4] == ["code", "input_file", "file", "prediction"]
    assert [row[:3] for row in found] == [[c, f, str(tmp_path / f)] for f, c, _ in rows]
    status, _, errors = command(capfd, "predict", tmp_path / "run", tmp_path / "1.png", *flags)
    assert status == 2 and "--keep takes columns of a table" in errors


def test_a_row_with_no_target_and_a_file_with_no_header(predict, tmp_path):
    table = write_csv(tmp_path / "a.csv", [["a", 9, ""], ["b", 0, "small"], ["c", 8, "?"]])
    found = predict([table], "name", "kind")[1]
    assert [row[:3] for row in found[1:]] == [
        ["a", "", "big"],
        ["b", "small", "small"],
        ["c", "?", "big"],
    ]


def test_formulas_stay_text_and_clashing_names_give_way(predict, tmp_path):
    names = ["prediction", "input_prediction", "=A1"]
    table = write_csv(tmp_path / "a.csv", [[*names, "size"], ["=1+1", "@home", "+1", 9]])
    said, (header, row) = predict([table], *names)
    assert header[:4] == ["input_input_prediction", "input_prediction", "'=A1", "prediction"]
    assert row[:4] == ["'=1+1", "'@home", "+1", "big"]
    assert "'prediction' is written as 'input_input_prediction'" in said


def test_a_column_that_any_file_lacks_is_refused(predict, tmp_path):
    first = write_csv(tmp_path / "a.csv", [["code", "size"], ["x", 1]])
    second = write_csv(tmp_path / "b.csv", [["other", "size"], ["y", 1]])
    assert "the nearest is 'code'" in predict([first], "coed")[0]
    assert "b.csv: --keep names the column 'code'" in predict([first, second], "code")[0]


def test_each_token_has_the_cells_of_its_sequence(tmp_path, capfd):
    records = [{"id": f"0{n}", "x": [1, 2, 3][:n], "y": [0, 1, 0][:n]} for n in (2, 1, 3)]
    (data := tmp_path / "s.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    model = {"layers": [{"type": "embedding", "units": 2}], "loss": "cross_entropy"}
    train(tmp_path / "run", {"train": str(data), "format": "sequences"}, model, steps=1)
    command(capfd, "predict", tmp_path / "run", data, "--keep", "id", "-o", tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[0].startswith("id,example,position,prediction")
    starts = ["02,0,0", "02,0,1", "01,1,0", "03,2,0", "03,2,1", "03,2,2"]
    assert [line[:6] for line in lines[1:]] == starts
