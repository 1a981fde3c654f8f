import datetime
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import singa_py
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.fit import exact_sum
from singa_py.errors import JobError
from singa_py.job import prepare
from singa_py.job.sources.sources import request_of
from tests.data.formats.tables.tables import job_for, read, values

MIXED = "size,colour,y\n1,red,no\n-999,Blue,yes\n4,NA,no\n,red,yes\n"


def table(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def test_gaps_and_categories(tmp_path):
    test = "size,colour,y\n?,green,yes.\n"
    source = read(tmp_path, MIXED, missing=["-999"], test=test, labels={"yes.": "yes"})
    x = [[1, 0, 0, 0, 1], [2.5, 1, 0, 1, 0], [4, 0, 1, 0, 0], [2.5, 1, 0, 0, 1]]
    assert values(source) == (x, [0, 1, 0, 1])
    assert values(source, "test") == ([[2.5, 1, 0, 0, 0]], [1])
    assert "1 in 'colour'" in source.splits["test"].notes[0]
    assert "Categories, one-hot: colour (3)." in source.encoding.describe()


def test_only_measures_are_standardised(tmp_path):
    scaling = prepare(job_for(tmp_path, MIXED, missing=["-999"])).data["train"].scaling
    assert scaling.shift.tolist() == [2.5, 0, 0, 0, 0]
    assert scaling.scale.tolist() == pytest.approx([np.std([1, 2.5, 4, 2.5]), 1, 1, 1, 1])


@pytest.mark.parametrize("content", ["colour,size\nBlue,7\n", "7,Blue\n", "7,Blue,unknown\n"])
def test_new_rows_need_no_target(tmp_path, content):
    encoding = read(tmp_path, MIXED).encoding
    (tmp_path / "new").write_text(content)
    examples = encoding.read([DataFile(tmp_path / "new", "data")], need_targets=False)
    assert {name: c.tolist() for name, c in examples.columns.items()} == {"x": [[7, 0, 0, 1, 0]]}


@pytest.mark.parametrize(
    ("written", "labels", "numbers"),
    [
        (["+1", "-1", "1.0"], ["-1", "1"], [1, 0, 1]),
        (["10", "9", "3"], ["3", "9", "10"], [2, 1, 0]),
        (["007", "010"], ["007", "010"], [0, 1]),
        (["b", "é", "B"], ["B", "b", "é"], [1, 2, 0]),
    ],
)
def test_classes_are_the_users_own_in_order(tmp_path, written, labels, numbers):
    source = read(tmp_path, table("a,y", enumerate(written)))
    assert (source.encoding.target.labels, values(source)[1]) == (labels, numbers)


def test_labels_that_differ_only_in_spelling_get_a_remark(tmp_path):
    lines = read(tmp_path, "a,y\n1,yes\n2,Yes.\n").encoding.describe()
    assert "Kept apart in y, though alike: 'Yes.' and 'yes'." in lines


def test_an_unseen_label_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"test .*line 3, column 'y'.*'maybe'.*data\.labels"):
        read(tmp_path, MIXED, test="size,colour,y\n1,red,no\n1,red,maybe\n")


def test_the_model_must_have_a_score_for_each_class(tmp_path):
    with pytest.raises(JobError, match="Give the last layer 2 unit"):
        prepare(job_for(tmp_path, MIXED, layers=[{"type": "linear", "units": 3}]))
    one = [{"type": "linear", "units": 1}]
    job = job_for(tmp_path, "a,y\n1,1\n2,-1\n", "binary_cross_entropy", one)
    assert prepare(job).data["train"].columns["y"].tolist() == [[1], [0]]


def test_nothing_is_fitted_on_held_out_rows(tmp_path):
    rows = [[i * i, "ab"[i % 2], 1e6 + i] for i in range(30)]
    options = {"loss": "mse", "holdout": 0.2}
    kept, held = request_of(job_for(tmp_path, "", **options)).split_rows(30).values()
    source = read(tmp_path, table("a,b,y", rows), **options)
    targets = [rows[i][2] for i in kept]
    target = source.encoding.target
    assert target.shift == np.float32(statistics.mean(targets))
    assert target.scale == pytest.approx(statistics.pstdev(targets), rel=1e-4)
    assert source.splits["train"].y * np.float64(target.scale) + target.shift == pytest.approx(
        targets, abs=1e-3
    )
    assert source.splits["test"].places.tolist() == (held + 2).tolist()
    for i in held:
        rows[i] = ["", "c", -5]
    other = read(tmp_path, table("a,b,y", rows), **options)
    assert other.encoding == source.encoding
    assert other.fingerprints["train"] == source.fingerprints["train"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_sums_are_exact(numbers):
    assert exact_sum(np.array(numbers, np.float32)) == sum(map(Fraction, numbers))


def test_columns_with_nothing_to_learn_are_left_out_with_a_remark(tmp_path):
    rows = [[i + 1, f"n{i}", f"it was a {i % 20} day", "", i * 7, i % 3, i % 2] for i in range(30)]
    content = table("row,name,note,blank,order_id,a,y", rows)
    encoding = read(tmp_path, content).encoding
    assert list(encoding.left_out) == ["row", "name", "note", "blank", "order_id"]
    assert "Left out: note (it is free text)." in encoding.describe()
    rules = {"row": "number", "name": {"type": "category", "units": 3}, "a": "category"}
    train = read(tmp_path, content, columns=rules).splits["train"]
    assert train.x[1].tolist() == [2, 0, 1, 0]
    assert train.columns["name"][:3].tolist() == [1, 2, 13]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-02-29", "1999-03-04T17:30:00Z"),
        ("29/02/2024", "4/3/1999 5:30 PM"),
        ("2/29/24", "03/04/99 17:30"),
        ("Feb 29 2024", '"March 4, 1999 18:30+01:00"'),
        ("2024-02-28 24:00", "1999-03-04 17:29:60"),
        ("29 Februar 2024 0:00 AM", "4 MARCH 1999 17:30 pm"),
        ("29-Feb-24", "04-Mar-99 17:30"),
        ("29.02.2024", "04.03.1999 18:30:00.0+0100"),
    ],
)
def test_dates(tmp_path, first, second):
    content = f"when,y\n{first},0\n{second},1\n"
    moments = [datetime.datetime(2024, 2, 29), datetime.datetime(1999, 3, 4, 17, 30)]
    day, epoch = datetime.timedelta(1), datetime.datetime(1970, 1, 1)
    expected = [[(m - epoch) / day, m.month, m.weekday(), m.hour + m.minute / 60] for m in moments]
    assert values(read(tmp_path, content))[0] == np.float32(expected).tolist()


@pytest.mark.parametrize(
    "cell",
    ["Marketing 1 2020", "2020-01-02 24:59", "2020-01-02 13:00 AM", "2020-04-31", "1.2.3", "1/2"],
)
def test_what_only_resembles_a_date_is_none(tmp_path, cell):
    content = f"when,y\n{cell},0\n{cell},1\n"
    assert read(tmp_path, content, header=True).encoding.inputs[0].kind == "category"
    with pytest.raises(JobError, match="is not a date"):
        read(tmp_path, content, header=True, columns={"when": "date"})


def test_september_has_three_spellings(tmp_path):
    content = "when,y\n30 Sep 2021,0\n30 Sept. 2021,1\n"
    x, _ = values(read(tmp_path, content + "30 september 21,1\n"))
    assert x == [[18900, 9, 3, 0]] * 3


def test_dates_in_doubt_need_an_order(tmp_path):
    doubtful = "when,y\n01/02/2024,0\n03/04/2024,1\n"
    with pytest.raises(JobError, match=r"line 2, column 'when': '01/02/2024' may be in the order"):
        read(tmp_path, doubtful)
    stated = read(tmp_path, doubtful, columns={"when": {"type": "date", "order": "mdy"}})
    assert values(stated)[0][0][1] == 1
    clear = "when,y\n31/01/2024,0\n31/03/2024,1\n"
    assert values(read(tmp_path, clear, test=doubtful), "test")[0][0][1] == 2
    with pytest.raises(JobError, match="line 4, column 'when': '2023-02-29' is not a date"):
        read(tmp_path, "when,y\n2023-01-01,0\n2023-01-02,0\n2023-02-29,0\n")


BY_NAME = [
    {"type": "embedding", "units": 1, "inputs": ["userId"], "name": "user", "std": 0},
    {"type": "embedding", "units": 1, "inputs": ["film"], "name": "own", "std": 0},
    {"type": "add", "inputs": ["user", "own"]},
]


@pytest.mark.parametrize("layers", [[{"type": "linear", "units": 1}], BY_NAME])
def test_ids_are_embedded_and_learned(tmp_path, layers):
    rows = [[u, f * 10**12, u % 3 + f % 2] for u in range(12) for f in range(9)]
    (tmp_path / "ratings.csv").write_text(table("userId,film,rating", rows))
    job = {
        "data": {"train": str(tmp_path / "ratings.csv"), "columns": {"film": "category"}},
        "model": {"layers": layers, "loss": "mse"},
        "train": {"batch": 36, "epochs": 60},
        "updater": {"type": "adam", "lr": 0.03},
    }
    singa_py.train(job, tmp_path / "run", threads=1)
    (tmp_path / "new.csv").write_text(table("userId,film", [[5, 10**12], [3, 0], [99, 0]]))
    predictions = singa_py.load(tmp_path / "run").predict(tmp_path / "new.csv")
    assert predictions.values.ravel()[:2] == pytest.approx([3, 0], abs=0.1)
    assert "1 in 'userId'" in predictions.notes[0]


def test_ids_need_an_embedding(tmp_path):
    layers = [{"type": "linear", "units": 2, "inputs": ["id"]}]
    with pytest.raises(JobError, match=r"layers\[0\]: 'id' holds ids"):
        prepare(job_for(tmp_path, "id,y\n7,0\n7,1\n", layers=layers))
