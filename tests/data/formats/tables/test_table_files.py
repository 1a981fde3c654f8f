import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from singa_py.data import decoding
from singa_py.data.formats.tables.readers import delimited
from singa_py.errors import JobError, RunError
from singa_py.job.spec.load import load_job
from tests.data.formats.tables.tables import read, values
from tests.job.jobs import JOB, load

CLEAN = "a,b,label\n1.5,-2,0\n3,4.25,1\n"

SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "no header": "1.5,-2,0\n3,4.25,1",
    "bom and no header": "\ufeff1.5,-2,0\n3,4.25,1\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": " 1.5   -2 0\n   3 4.25 1 \n",
    "decimal commas": "1,5;-2;0\n3;4,25;1\n",
    "quoted decimal commas": 'a,b,label\n"1,5",-2,0\n3,"4,25",1\n',
    "stray spaces": ' a , "b" ,label \n 1.5 , "-2" ,0\n3,\u00a04.25,1 \n',
    "exponents": "1.5e0,-2E+00,0.0\n+3,425e-2,1.\n",
    "empty rows": "\n\na,b,label\n  \n1.5,-2,0\n,,\n3,4.25,1\n,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Survey; 2024\n\n" + CLEAN,
    "padded titles": "Survey,,\nRows,2,\n" + CLEAN,
    "title and no header": "Survey of 2024\n1.5,-2,0\n3,4.25,1\n",
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "names with marks": '"a; in\nmm","b, or c",label\n1.5,-2,0\n3,4.25,1\n',
    "utf-16": CLEAN.encode("utf-16"),
    "code page": CLEAN.replace("a,", "größe,").encode("cp1252"),
    "row numbers": ",a,b,label\n0,1.5,-2,0\n1,3,4.25,1\n",
    "minus sign": CLEAN.replace("-", "\u2212"),
    "json": '{"a": 1.5, "b": -2, "c": 0}\n\n{"c": 1, "b": "4.25", "a": 3}\n',
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_dialect_gives_the_same_values(tmp_path, content):
    assert values(read(tmp_path, content)) == ([[1.5, -2], [3, 4.25]], [0, 1])


REFUSED = {
    "empty": (" \n", "the file is empty"),
    "header only": ("a,b\n", "a header but no examples"),
    "one column": ("1\n2\n", "found one column"),
    "binary": (bytes(range(256)), "neither text nor Parquet"),
    "short gzip": (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated or damaged"),
    "short parquet": (b"PAR1\x15" + bytes(50), "truncated or damaged"),
    "short row": (CLEAN + "5,6", "line 4 ('5,6') has 2 cell(s), but the header on line 1 has 3"),
    "long row": (CLEAN + "5,5,6,1", "Cells with commas in them need quotes"),
    "short first row": ("1,2\n1,2,3\n4,5,6\n", "line 1 ('1,2') has 2 cell(s), but most rows"),
    "short header": ("a,b\n1,2,3\n2,5,6\n", "line 1 ('a,b') has 2 cell(s)"),
    "text in the first row": ("1,x,3\n4,5,6\n", "line 1 may be column names or an example"),
    "years as names": ("land,2019,2020\nPeru,4,5\n", "Set data.header = true or false"),
    "numbered columns": ("0,1,2\n4,5,6\n", "Set data.header = true or false"),
    "text among numbers": (CLEAN + "\n1,two,0", "line 5, column 'b': 'two' is not a number"),
    "text among class numbers": (CLEAN + "1,2,cat", "line 4, column 'label': 'cat' is not a"),
    "prices": ("a,y\n$5,0\n$6.50,1\n", "line 2, column 'a': '$5' is not a number"),
    "code": (CLEAN + "2024_01,2,0", "'2024_01' is not a number"),
    "no target": ("a,y\n1,\n2,NA\n", "the target 'y' is missing in every row"),
    "fraction as a class": (CLEAN + "1,2,0.5", 'set model.loss = "mse"'),
    "overflow": (CLEAN + "1,1e39,0", "line 4, column 'b': '1e39' is not a finite float32"),
    "repeated name": ("a,a,b\n4,5,6\n", "2 columns are named 'a'"),
    "two marks": ("1,5;2\n1.25;3\n", "'1.25' has the other decimal mark: line 1"),
    "commas in doubt": ('a,b\n"1,234",2\n', "line 2, column 'a': '1,234' may have decimals or"),
    "points in doubt": ("a;b\n1.234;2\n", "'1.234' may have decimals or thousands"),
    "open quote": (CLEAN + '"' + "1,2,3\n" * 9, "line 4: a quote is never closed"),
    "two open quotes": ('a,y\np,0\n"q,1\n"r,0\np,1\n', "line 3: a quote is never closed"),
    "after a cell of two lines": ('a,y\n"p\nq",0\np,1\np\n', "line 5 ('p') has 1 cell(s)"),
    "totals": ("a,b,y\np,1,1\nq,2,0\nTotal,3,1\n", "line 4 ('Total') looks like a row of totals"),
    "bad json": ('{"a": 1, "y": 0}\n{"a": 1,\n', "line 2 ('{\"a\": 1,') is not a JSON object"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusal_names_key_file_and_cause(tmp_path, content, message):
    with pytest.raises(JobError) as caught:
        read(tmp_path, content)
    assert f"data.train: {tmp_path / 'train (1).CSV'}: " in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0,1,2\n4,5,6\n", {"header": True}, [[4, 5]]),
        ("0,1,2\n4,5,6\n", {"header": False}, [[0, 1], [4, 5]]),
        ("1,125;2\n", {"decimal": ","}, [[1.125]]),
        ("1,125;2\n", {"decimal": "."}, [[1125]]),
        ("1,125;2\n0,5;3\n", {}, [[1.125], [0.5]]),
        ("1.125;2\n1.000,5;3\n2 000;3\n", {}, [[1125], [1000.5], [2000]]),
        ("1.125,2\n", {}, [[1.125]]),
        (CLEAN, {"target": 0, "loss": "mse"}, [[-2, 0], [4.25, 1]]),
        (CLEAN, {"target": "B", "loss": "mse"}, [[1.5, 0], [3, 1]]),
        ("y,Y\n1,2\n", {"target": "Y"}, [[1]]),
        ("p,q\nr,s\np,s\nr,q\n", {}, [[1, 0], [0, 1], [1, 0], [0, 1]]),
    ],
)
def test_options_and_evidence_settle_doubt(tmp_path, content, options, expected):
    # One row is one class, which only a quantity may be.
    options = options | {"loss": "mse"} if len(expected) == 1 else options
    assert values(read(tmp_path, content, **options))[0] == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "lable"}, "the nearest is 'label'"),
        (CLEAN, {"columns": {"bb": "id"}}, "the nearest is 'b'"),
        (CLEAN, {"columns": {"label": "ignore"}}, "makes the target 'label'"),
        (CLEAN, {"columns": {"a": {"type": "number", "units": 3}}}, "`units` is for a category"),
        (CLEAN, {"columns": {"a": "ignore", "b": "ignore"}}, "no column is left"),
        (CLEAN, {"target": 3}, "data.target is 3, but the table has 3 columns"),
        ("1,2\n", {"target": "a"}, "no header was found"),
        (CLEAN, {"decimal": ","}, "'1.5' has the other decimal mark: data.decimal is \",\""),
        (CLEAN, {"test": "a,c,label\n1,2,0\n"}, "data.train has the column 'b'"),
        (CLEAN, {"test": "1,0\n"}, "do not match the 3"),
    ],
)
def test_options_that_do_not_fit_the_file(tmp_path, content, options, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, content, **options)


@pytest.mark.parametrize("content", ["LABEL;note;B ;A\n1;fine;8;7\n", "7,8,1\n"])
def test_another_table_follows_the_training_columns(tmp_path, content):
    assert values(read(tmp_path, CLEAN, test=content), "test") == ([[7, 8]], [1])


@pytest.mark.parametrize(
    ("label", "saved_as", "options"),
    [
        ("€", "utf-8", {}),
        ("Peña", "cp1252", {}),
        ("Łódź", "cp1250", {"code_page": "cp1250"}),
        ("Łódź", "utf-8", {"code_page": "cp1250"}),
    ],
)
def test_labels_keep_their_letters(tmp_path, label, saved_as, options):
    source = read(tmp_path, f"a,y\n1,A\n2,{label}\n".encode(saved_as), **options)
    assert source.encoding.target.labels == ["A", label]


def test_letters_after_a_long_plain_start(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_HEAD_BYTES", 8)
    content = "a,y\n1,A\n2,é\n"
    assert read(tmp_path, content + "3,e\u0301\n").encoding.target.labels == ["A", "é"]
    with pytest.raises(JobError, match="name its code page"):
        read(tmp_path, content.encode("cp1252"))


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "cp1252"])
def test_job_files_in_other_character_sets(tmp_path, saved_as):
    text = JOB.replace("train.csv", "données.csv")
    expected = load(tmp_path, text=text)
    (tmp_path / "job.toml").write_bytes(text.replace("\n", "\r\n").encode(saved_as))
    assert load_job(tmp_path / "job.toml") == expected


def test_formats_files_and_chunks_give_one_fingerprint(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    columns = {
        "size": [None if i % 7 == 0 else random.normal() * 10.0 ** (i % 9) for i in range(300)],
        "kind": [["a,\n b", 'say "c"', None][i % 3] for i in range(300)],
        "day": np.datetime64("2020-01-01") + random.integers(0, 999, 300),
        "user_id": random.integers(0, 9, 300).astype(float),
        "y": random.normal(size=300),
    }
    table, parquet, text = pa.table(columns), io.BytesIO(), io.BytesIO()
    pyarrow.parquet.write_table(table, parquet, row_group_size=70)
    pyarrow.csv.write_csv(table, text)
    lines = [json.dumps(row, default=str) + "\n" for row in table.to_pylist()]
    (tmp_path / "1.part").write_text("".join(lines[:11]))
    pyarrow.parquet.write_table(table[11:], tmp_path / "2.part")
    options = {"loss": "mse", "holdout": 0.2}
    expected = read(tmp_path, parquet.getvalue(), **options).fingerprints
    assert read(tmp_path, "".join(lines), **options).fingerprints == expected
    assert read(tmp_path, "", train="*.part", **options).fingerprints == expected
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 500)
    assert read(tmp_path, text.getvalue(), **options).fingerprints == expected
    columns["y"][5] += 0.001
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "other")
    assert read(tmp_path, "", train="other", **options).fingerprints != expected


def test_an_error_names_the_right_one_of_several_files(tmp_path):
    (tmp_path / "1.csv").write_text("a,y\n1,0.5\n")
    (tmp_path / "2.csv").write_text("a,y\n1,0.25\n\n2,7\n")
    examples = read(tmp_path, "", train="?.csv", loss="binary_cross_entropy").splits["train"]
    assert str(examples.error("y", examples.y > 1, "{}")).endswith("2.csv: line 4: 7")


def test_a_real_table_matches_numpy(shared, tmp_path):
    path = shared / "data/wine-quality/winequality-white.csv"
    source = read(tmp_path, path.read_bytes())
    expected = np.loadtxt(path, np.float32, delimiter=";", skiprows=1)
    assert source.encoding.target.labels == list("3456789")
    assert np.array_equal(np.c_[source.splits["train"].x, source.splits["train"].y + 3], expected)


def test_arrow_is_not_started_without_threads_to_spare(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "threads_left", lambda: 0)
    delimited._check_threads.cache_clear()
    with pytest.raises(RunError, match="ulimit -u"):
        read(tmp_path, CLEAN + "7,7,1\n")
