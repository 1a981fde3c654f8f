import gzip
import tracemalloc

import numpy as np
import pytest

from singa_py.data.files import DataFile
from singa_py.data.table import read_table
from singa_py.errors import JobError

CLEAN = "a,b,label\n1.5,-2,0\n3,4.25,1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "Table (1).CSV"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(DataFile(path, "key"), **options)

    return read


def values(table):
    examples, _ = table
    assert examples.x.dtype == examples.y.dtype == np.float32
    return examples.x.tolist(), examples.y.tolist()


SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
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
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_dialect_gives_the_same_values(read, content):
    assert values(read(content)) == ([[1.5, -2], [3, 4.25]], [0, 1])


REFUSED = {
    "empty": (" \n", "the file is empty"),
    "header only": ("a,b\n", "a header but no examples"),
    "one column": ("1\n2\n", "found one column"),
    "utf-16": (CLEAN.encode("utf-16"), "not UTF-8 text"),
    "short gzip": (gzip.compress(CLEAN.encode())[:-9], "truncated or damaged"),
    "short row": (CLEAN + "5,6", "line 4 ('5,6') has 2 cell(s), but the header on line 1 has 3"),
    "long row": (CLEAN + "5,5,6,1", "Numbers with commas in them need quotes"),
    "short first row": ("1,2\n1,2,3\n4,5,6\n", "line 1 ('1,2') has 2 cell(s), but most rows"),
    "short header": ("a,b\n1,2,3\n2,5,6\n", "line 1 ('a,b') has 2 cell(s)"),
    "text in the first row": ("1,x,3\n4,5,6\n", "line 1, column 2: 'x' is not a number"),
    "gap in the first row": ("1,2,\n4,5,6\n", "line 1, column 3: the value is missing"),
    "category": (CLEAN + "1,2,cat", "line 4, column 3 (label): 'cat' is not a number"),
    "date": (CLEAN + "2024-01-02,2,0", "'2024-01-02' is not a number"),
    "code": (CLEAN + "2024_01,2,0", "'2024_01' is not a number"),
    "nan": (CLEAN + "\n1,NaN,0", "line 5, column 2 (b): the value is missing ('NaN')"),
    "overflow": (CLEAN + "1,1e39,0", "line 4, column 2 (b): '1e39' is not a finite float32"),
    "row numbers": (",a,b\n0,5,6\n", "line 1: column 1 has no name"),
    "repeated name": ("a,a,b\n4,5,6\n", "2 columns are named 'a'"),
    "numbered columns": ("0,1,2\n4,5,6\n", "Set data.header = true or false"),
    "two marks": ("1,5;2\n1.234;3\n", "line 2 has '1.234', but line 1 has '1,5'"),
    "commas in doubt": ('a,b\n"1,234",2\n', "line 2 has '1,234', where \",\" may mark decimals"),
    "points in doubt": ("a;b\n1.234;2\n", "line 2 has '1.234', where \".\" may mark decimals"),
    "open quote": (CLEAN + '"' + "1,2,3\n" * 30_000, "line 4: field larger"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusal_names_key_file_and_cause(read, tmp_path, content, message):
    with pytest.raises(JobError) as caught:
        read(content)
    assert str(caught.value).startswith(f"key: {tmp_path / 'Table (1).CSV'}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0,1,2\n4,5,6\n", {"header": True}, ([[4, 5]], [6])),
        ("0,1,2\n4,5,6\n", {"header": False}, ([[0, 1], [4, 5]], [2, 6])),
        ("1,125;2\n", {"decimal": ","}, ([[1.125]], [2])),
        ("1.125;2\n", {"decimal": "."}, ([[1.125]], [2])),
        ("1,125;2\n0,5;3\n", {}, ([[1.125], [0.5]], [2, 3])),
        ("1.125,2\n", {}, ([[1.125]], [2])),
        (CLEAN, {"target": 0}, ([[-2, 0], [4.25, 1]], [1.5, 3])),
        (CLEAN, {"target": "B"}, ([[1.5, 0], [3, 1]], [-2, 4.25])),
        ("y,Y\n1,2\n", {"target": "Y"}, ([[1]], [2])),
    ],
)
def test_options_and_evidence_settle_doubt(read, content, options, expected):
    assert values(read(content, **options)) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "lable"}, "the nearest is 'label'"),
        (CLEAN, {"target": 3}, "data.target is 3, but the table has 3 columns"),
        ("1,2\n", {"target": "a"}, "no header was found"),
        (CLEAN, {"decimal": ","}, "line 2 has '1.5', but data.decimal is \",\""),
    ],
)
def test_options_that_do_not_fit_the_file(read, content, options, message):
    with pytest.raises(JobError, match=message):
        read(content, **options)


@pytest.mark.parametrize("content", ["LABEL;note;B ;A\n1;fine;8;7\n", "7,8,1\n"])
def test_another_table_follows_the_training_columns(read, content):
    assert values(read(content, like=read(CLEAN)[1])) == ([[7, 8]], [1])


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,c,label\n1,2,3\n", "data.train has the column 'b'"), ("1,2\n", "do not match the 3")],
)
def test_another_table_needs_the_training_columns(read, content, message):
    with pytest.raises(JobError, match=message):
        read(content, like=read(CLEAN)[1])


def test_examples_remember_their_lines(read):
    examples, _ = read(SAME["empty rows"])
    assert [examples.place(0), examples.place(1)] == ["line 5", "line 7"]


def test_memory_follows_the_result(read):
    content = (b"0.25," * 49 + b"1\n") * 5000
    tracemalloc.start()
    try:
        examples, _ = read(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * examples.x.nbytes


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optdigits/optdigits.tra", {"delimiter": ","}),
        ("wine-quality/winequality-white.csv", {"delimiter": ";", "skiprows": 1}),
    ],
)
def test_real_tables_match_numpy(shared, name, options):
    path = shared / "data" / name
    examples, _ = read_table(DataFile(path, "key"))
    expected = np.loadtxt(path, np.float32, **options)
    assert np.array_equal(np.column_stack([examples.x, examples.y]), expected)
