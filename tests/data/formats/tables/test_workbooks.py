"""Workbooks as people keep them."""

import datetime
import io
import re
import zipfile

import openpyxl
import pytest

from singa_py.data.formats.tables.readers import formulas
from singa_py.errors import JobError
from tests.data.formats.tables.tables import read

HEADER = ["region", "size", "price", "sold", "y"]
ROWS = [
    ["north" if i < 6 else "south\nwest", 3 * i % 11 + 2, 1.25 + 7 * i % 5, day, "ab"[i % 2]]
    for i in range(12)
    for day in [datetime.date(2024, 1 + i, 13 + i)]
]
TOTALS = ["Total", *(sum(row[at] for row in ROWS) for at in (1, 2))]
CSV = "\n".join(",".join(f'"{cell}"' for cell in row) for row in [HEADER, *ROWS])


def workbook(rows=(HEADER, *ROWS), merges=(), values=None, **others):
    """`values` are the results of formulas, which openpyxl does not compute."""
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.title = "Sales"
    for name, own in {"Sales": rows, **others}.items():
        sheet = book[name] if name in book else book.create_sheet(name, 0)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in own:
            sheet.append(row)
    for cells in merges:
        book["Sales"].merge_cells(cells)
    book.save(content)
    with zipfile.ZipFile(content) as old, zipfile.ZipFile(content := io.BytesIO(), "w") as new:
        for name in old.namelist():
            part = old.read(name).decode()
            for formula, value in (values or {}).items():
                saved = f"<f>{formula}</f><v>{value}</v>"
                part = re.sub(f"<f>{re.escape(formula)}</f><v( ?/|></v)>", saved, part)
            new.writestr(name, part)
    return content.getvalue()


def with_column(at, change):
    return [
        HEADER,
        *([*row[:at], change(i, row[at]), *row[at + 1 :]] for i, row in enumerate(ROWS)),
    ]


def shifted(rows):
    return [[None, None, *row] for row in rows]


SUMS = {"SUM(B2:B13)": TOTALS[1], "SUM(C2:C13)": TOTALS[2]}
MEAN = ["Mean", None, "=AVERAGE(C2:C14)"]
TWO_ROWS = [["region", "Measures", None, "sold", "y"], [None, "size", "price"]]
SAME = {
    "plain": {},
    "a title": {"rows": [["Sales, 2024"], ["by", "Ann"], [], HEADER, *ROWS], "merges": ["A1:E1"]},
    "a title just above": {"rows": [["y"], HEADER, *ROWS], "merges": ["A1:E1"]},
    "margins": {"rows": [["Sales"], [], *shifted([HEADER, *ROWS[:5], [], *ROWS[5:]])]},
    "an empty column": {"rows": [[*row[:2], None, *row[2:]] for row in [HEADER, *ROWS]]},
    "a side note": {"rows": [HEADER, [*ROWS[0], None, "check this"], *ROWS[1:]]},
    "footnotes": {"rows": [HEADER, *ROWS, [], [None, "Source: the shop"], ["In euros"]]},
    "numbers as text": {"rows": with_column(2, lambda i, x: f" {x}" if i % 2 else x)},
    "decimal commas": {"rows": with_column(2, lambda i, x: f"{x}".replace(".", ",") if i else x)},
    "dates as text": {"rows": with_column(3, lambda i, x: f"{x}" if i % 2 else x)},
    "a formula": {"rows": with_column(1, lambda i, x: x if i else "=1+1"), "values": {"1+1": 2}},
    "merged down": {"merges": ["A2:A7", "A8:A13"]},
    "a header of two rows": {
        "rows": [*TWO_ROWS, *ROWS],
        "merges": ["A1:A2", "B1:C1", "D1:D2", "E1:E2"],
    },
    "headings over names": {"rows": [*TWO_ROWS, *ROWS], "merges": ["B1:C1"]},
    "a tall header": {"rows": [HEADER, [], *ROWS], "merges": [f"{x}1:{x}2" for x in "ABCDE"]},
    "typed totals": {"rows": [HEADER, *ROWS, TOTALS]},
    "summed totals": {"rows": [HEADER, *ROWS, [None, *(f"={x}" for x in SUMS)]], "values": SUMS},
    "totals never computed": {"rows": [HEADER, *ROWS, [], ["All", *(f"={x}" for x in SUMS)]]},
    "subtotals and a mean": {
        "rows": [HEADER, *ROWS[:6], ["north", "=SUBTOTAL(9,B2:B7)"], *ROWS[6:], MEAN],
        "values": {"SUBTOTAL(9,B2:B7)": 35, "AVERAGE(C2:C14)": 3},
    },
    "other sheets": {
        "notes": [["Read me"]],
        "empty": [],
        "hidden": [HEADER, *ROWS[:4]],
        "summary": [["mean", "=1+2"], [1, 2]],
        "dictionary": [["column", "meaning"], *([name, "..."] for name in HEADER)],
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), CSV, target="y")


@pytest.mark.parametrize("case", SAME)
def test_it_gives_the_examples_of_a_clean_table(tmp_path, clean, case):
    source = read(tmp_path, workbook(**SAME[case]), target="y")
    assert source.fingerprints == clean.fingerprints
    assert [field.name for field in source.encoding.inputs] == HEADER[:-1]


def test_places_are_the_rows_of_the_sheet_and_what_is_skipped_is_said(tmp_path):
    rows = [
        ["Sales"],
        [],
        *with_column(2, lambda i, x: "#DIV/0!" if i in (3, 4) else x),
        TOTALS[:2],
    ]
    train = read(tmp_path, workbook(rows), target="y").splits["train"]
    assert [train.place(at) for at in (0, 11)] == ["row 4", "row 15"]
    assert train.x[:, 4].tolist() == [0, 0, 0, 1, 1] + [0] * 7  # the flag of a missing price
    assert train.notes == [
        "the table starts on row 3, below a title.",
        "1 row(s) of totals are skipped, the first on row 16.",
        "2 cell(s) hold errors such as #DIV/0!, and count as missing, the first in C7.",
    ]


def test_examples_that_only_resemble_totals_are_kept(tmp_path):
    # A gap that is filled with a mean, and a sum beside a whole row of data.
    rows = with_column(2, lambda i, x: {5: "=AVERAGE(C2:C6)", 11: "=SUM(C11:C12)"}.get(i, x))
    rows[-2][0] = "Total"
    content = workbook(rows, values={"AVERAGE(C2:C6)": 3, "SUM(C11:C12)": 5})
    assert len(read(tmp_path, content, target="y").splits["train"]) == 12
    content = workbook([HEADER, *ROWS, [*TOTALS, *ROWS[0][3:]]])
    assert len(read(tmp_path, content, target="y", check_totals=False).splits["train"]) == 13


@pytest.mark.parametrize(
    "formula", ["Sales[[#This Row],[size]]/SUM(Sales[size])", "SUM(Sales[size])"]
)
def test_a_total_within_each_row_makes_it_no_row_of_totals(tmp_path, formula):
    rows = [["size", "share", "y"], *([row[1], f"={formula}", row[4]] for row in ROWS)]
    assert (
        len(read(tmp_path, workbook(rows, values={formula: 1}), target="y").splits["train"]) == 12
    )


def test_headings_tell_equal_names_apart(tmp_path):
    top = [["2023", None, "2024", None, "y"], ["low", "high", "low", "high"]]
    rows = [*top, *([i * 1.5, i * 2, 3 - i, 9 * i, i % 2] for i in range(8))]
    source = read(tmp_path, workbook(rows, ["A1:B1", "C1:D1", "E1:E2"]), target="y")
    assert source.encoding.names == ["2023 low", "2023 high", "2024 low", "2024 high", "y"]


@pytest.mark.parametrize(
    ("sheet", "rows"), [("sales", 12), ("2024", 4), (2024, 4), (0, 4), (1, 12)]
)
def test_a_sheet_by_name_or_position(tmp_path, sheet, rows):
    content = workbook(**{"2024": [HEADER, *ROWS[:4]]})
    assert len(read(tmp_path, content, target="y", sheet=sheet).splits["train"]) == rows


def test_each_split_may_have_its_own_sheet(tmp_path):
    content, sheet = workbook(new=[HEADER, *ROWS[:4]]), {"train": "Sales", "test": "new"}
    source = read(tmp_path, content, test=content, target="y", sheet=sheet)
    assert list(map(len, source.splits.values())) == [12, 4]


@pytest.mark.parametrize(("decimal", "value"), [(".", 1234), (",", 1.234)])
def test_a_number_as_text_that_may_have_thousands(tmp_path, decimal, value):
    content = workbook(with_column(2, lambda i, x: x if i else "1,234"))
    with pytest.raises(JobError, match="cell C2: the text '1,234' may have decimals or thousands"):
        read(tmp_path, content, target="y")
    x = read(tmp_path, content, target="y", decimal=decimal).splits["train"].x
    assert x[:2, 3].tolist() == pytest.approx([value, ROWS[1][2]])


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


REFUSED = {
    "two tables": (lambda: workbook(old=[HEADER, *ROWS]), {}, "any of the sheets 'old', 'Sales'"),
    "no such sheet": (workbook, {"sheet": "Sale"}, "no sheet 'Sale', only 'Sales'"),
    "an empty sheet": (lambda: workbook(new=[]), {"sheet": "new"}, "sheet 'new': it is empty"),
    "all empty": (lambda: workbook([]), {}, "its sheets are empty"),
    "a formula without its value": (
        lambda: workbook(with_column(1, lambda i, x: f"=C{i + 2}*2")),
        {},
        "cell B2 has a formula, but the file does not hold its value",
    ),
    "text among numbers": (
        lambda: workbook(with_column(1, lambda i, x: "ask" if i == 2 else x)),
        {},
        "row 4, column 'size': 'ask' is not a number",
    ),
    "two headers": (lambda: workbook([HEADER, *ROWS, HEADER, *ROWS]), {}, "row 14 repeats"),
    "truncated": (lambda: workbook()[:900], {}, "no workbook, or a damaged one"),
    "an archive": (lambda: zipped(table=CSV), {}, "if it is an archive, unzip it"),
}


@pytest.mark.parametrize(("make", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(tmp_path, make, keys, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, make(), target="y", **keys)


def test_a_stray_cell_far_away_is_refused_before_memory_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(formulas, "_BLOCK_BYTES", 200)
    book = openpyxl.load_workbook(io.BytesIO(workbook()))
    book.active["XFD1048576"] = "x"
    book.save(content := io.BytesIO())
    with pytest.raises(JobError, match="row 1,048,576 and column 16,384, which is past the limit"):
        read(tmp_path, content.getvalue(), target="y")
