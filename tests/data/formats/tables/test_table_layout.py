import pytest

from singa_py.data.files import DataFile
from singa_py.errors import JobError
from tests.data.formats.tables.tables import read, values


def rows(line, count=40):
    return "".join(line(i) + "\n" for i in range(count))


def predicted(folder, source, content):
    (folder / "new.csv").write_text(content)
    return source.encoding.read([DataFile(folder / "new.csv", "data")], False)


BODY = rows(lambda i: f"{i % 7}.5,{i % 5},{'pq'[i % 2]}")
TEXT = rows(lambda i: f"{'uv'[i % 2]},{'wx'[i % 3 > 0]},{'pq'[i % 2]}")
TAGS = rows(lambda i: f"{i % 7},{'uv'[i % 2]}|w,{'pq'[i % 2]}")
SUMMED = "n;b;y\n" + rows(lambda i: f"{'uv'[i % 2]};{i % 5},5;{i}")


@pytest.mark.parametrize("body", [BODY, TEXT], ids=["numbers", "text"])
@pytest.mark.parametrize("options", [{"target": "y"}, {}, {"target": 2, "header": True}])
@pytest.mark.parametrize("at", [0, 25])
def test_a_side_note_leaves_the_table_as_it_is(tmp_path, body, options, at):
    lines = body.splitlines()
    noted = "a,b,y,\n" + rows(lambda i: f"{lines[i]},{'check this' * (i == at)}")
    source = read(tmp_path, noted, **options)
    assert values(source) == values(read(tmp_path, "a,b,y\n" + body))
    assert f"not read, the first on line {at + 2}." in source.splits["train"].notes[0]


@pytest.mark.parametrize("options", [{"target": "y"}, {}, {"header": True}])
def test_r_writes_no_name_over_its_row_names(tmp_path, options):
    content = '"a" "b" "y"\n' + rows(lambda i: f'"{i + 1}" {i % 7}.5 {i % 5} "{"pq"[i % 2]}"')
    assert values(read(tmp_path, content, **options)) == values(read(tmp_path, BODY))


@pytest.mark.parametrize("title", ["Sales,report,2024", "Inputs,,Output", "Y", "Target,y"])
def test_the_header_is_the_row_with_the_target(tmp_path, title):
    source = read(tmp_path, f"{title}\na,b,y\n{BODY}", target="y")
    assert values(source) == values(read(tmp_path, BODY))


@pytest.mark.parametrize(
    ("content", "options", "categories"),
    [
        ("a,tags,y\n" + TAGS, {}, ("u|w", "v|w")),
        ("a,tags,y\n" + TAGS, {"target": "y"}, ("u|w", "v|w")),
        (TAGS, {"separator": ","}, ("u|w", "v|w")),
        (rows(lambda i: f'{i % 7},"St; {"uv"[i % 2]}",{i % 2}'), {}, ("St; u", "St; v")),
    ],
)
def test_marks_within_cells_do_not_separate(tmp_path, content, options, categories):
    source = read(tmp_path, content, **options)
    assert source.encoding.inputs[1].categories == categories
    assert source.splits["train"].x[:, 0].tolist() == [i % 7 for i in range(40)]


def test_a_cell_like_the_targets_name_is_no_header(tmp_path):
    source = read(tmp_path, "a,b,y\nu,w,y\ny,w,p\n" + TEXT, target="y")
    assert len(source.splits["train"]) == 42


DOUBT = "line 1 may be column names or an example"
REFUSED = {
    "short header": ("a,y\n" + BODY, {"header": True}, "line 1 .* has 2 cell"),
    "short header over text": ("a,y\n" + TEXT, {}, "line 1 .* has 2 cell"),
    "padded title over text": ("Made by,me,\na,b,y\n" + TEXT, {}, "on line 1 or on line 2"),
    "two separators": (TAGS, {}, "Set data.separator"),
    "wavelengths": ("400,402,class\n" + BODY, {}, DOUBT),
    "falling wavelengths": ("402,400,class\n" + BODY, {}, DOUBT),
    "dates": ("2020-01-31,2020-02-29,class\n" + BODY, {}, DOUBT),
    "decades": ("land,1990,2000\n" + rows(lambda i: f"c{i},{i},{i % 2}"), {}, DOUBT),
    "second header": (f"a,b,y\n{TEXT}a,b,y\n{TEXT}", {}, "line 42 repeats the header"),
    "sums": (SUMMED + "Summe;100;780\n", {}, "line 42 .* a row of totals"),
    "bare sums": (SUMMED + "\n;100,0;\n", {}, "line 43 .* a row of totals"),
    "total and mean": (SUMMED + "Total;100;1\nAverage;2;19\n", {}, "line 42 .* a row of totals"),
}


@pytest.mark.parametrize(("content", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_layout_is_refused(tmp_path, content, options, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, content, **options)


def test_one_input_is_not_split(tmp_path):
    source = read(tmp_path, "size;y\n1,5;0\n2,5;1\n")
    assert predicted(tmp_path, source, "size\n1,5\n2,75\n").x.tolist() == [[1.5], [2.75]]
    assert predicted(tmp_path, source, "Size\nsize,y\n3,1\n").x.tolist() == [[3]]
    with pytest.raises(JobError, match="between two columns or within"):
        predicted(tmp_path, source, "1,5\n2,75\n")
    source = read(tmp_path, "city,y\n" + rows(lambda i: ["New York,0", "San Jose,1"][i % 2]))
    assert predicted(tmp_path, source, "city\nSan Jose\nNew York\n").x.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("options", [{}, {"header": False}])
def test_given_names_are_matched_in_any_order(tmp_path, options):
    source = read(tmp_path, BODY, **options)
    assert predicted(tmp_path, source, "column_1,column_0\n2,1\n").x.tolist() == [[1, 2]]


def test_empty_rows_among_examples_are_counted(tmp_path):
    source = read(tmp_path, "a,b,y\n" + BODY)
    new = predicted(tmp_path, source, 'a,b,c\n1,2,"p\n\nq"\n,,\n\n3,4,r\n,,\n\n')
    assert new.x.tolist() == [[1, 2], [3, 4]]
    assert new.notes == ["2 empty row(s) are skipped, the first on line 5."]


@pytest.mark.parametrize(
    ("name", "count"),
    [("adult/adult.data", 32561), ("adult/adult.test", 16281), ("optdigits/optdigits.tes", 1797)],
)
def test_real_tables_without_headers_need_no_keys(shared, tmp_path, name, count):
    assert len(read(tmp_path, (shared / "data" / name).read_bytes()).splits["train"]) == count
