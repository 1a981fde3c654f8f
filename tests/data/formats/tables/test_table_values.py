"""Cells that could be read in two ways get the right value, or are refused."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from singa_py.data.files import DataFile
from singa_py.errors import JobError
from singa_py.job.sources.sources import request_of
from tests.data.formats.tables.tables import job_for, read, values


def new(folder, source, content=None):
    if content is not None:
        (folder / "new").write_text(content)
    return source.encoding.read([DataFile(folder / "new", "data")], need_targets=False)


def column(cells, header="a"):
    return f"{header},y\n" + "".join(f"{cell},{n % 2}\n" for n, cell in enumerate(cells))


ISO = column(["2024-01-31", "2023-05-02"])
DAY_FIRST = column(["31/01/2024", "02/05/2023"])
DMY = {"a": {"type": "date", "order": "dmy"}}


@pytest.mark.parametrize(
    ("train", "cell"),
    [
        (ISO, "05/03/24"),
        (ISO, "05-03-24"),
        (ISO, "15-Mar-24"),
        (DAY_FIRST, "24-03-05"),
        (column(["31 Jan 2024", "2 May 2023"]), "03/05/2024"),
    ],
)
def test_an_order_does_not_settle_dates_of_another_shape(tmp_path, train, cell):
    with pytest.raises(JobError, match="may be in the order"):
        read(tmp_path, train, test=column([cell]))


def test_a_stated_order_holds(tmp_path):
    with pytest.raises(JobError, match=r"line 2.*not in the order dmy that the job states"):
        read(tmp_path, column(["03/25/2024", "03/04/2024"]), columns=DMY)
    source = read(tmp_path, ISO, columns=DMY, test=column(["05/03/24"]))
    assert [row[1] for split in ("train", "test") for row in values(source, split)[0]] == [1, 5, 3]


def test_an_earlier_file_settles_a_later_one_unless_two_disagree(tmp_path):
    (tmp_path / "1.part").write_text(DAY_FIRST)
    (tmp_path / "3.part").write_text(column(["05/03/24"]))
    assert values(read(tmp_path, "", train="?.part"))[0][-1][1] == 3
    (tmp_path / "2.part").write_text(column(["01/31/2024"]))
    with pytest.raises(JobError, match=r"3\.part.*may be in the order"):
        read(tmp_path, "", train="?.part")


GERMAN = "a;b;y\n3.700;1,5;0\n3.800;2,5;1\n"


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
@pytest.mark.parametrize("separator", ";\t")
def test_trainings_mark_settles_files_with_its_separator(tmp_path, separator, options):
    source = read(tmp_path, GERMAN.replace(";", separator), **options)
    for row, expected in ("3.750;1,125", [3750, 1.125]), ("3.750;1.5", [3.75, 1.5]):
        content = f"a;b\n{row}\n".replace(";", separator)
        assert new(tmp_path, source, content).x.tolist() == [expected]
    assert new(tmp_path, source, "a,b\n3.750,1.125\n").x.tolist() == [[3.75, 1.125]]
    with pytest.raises(JobError, match="may have decimals or thousands"):
        new(tmp_path, source, "a|b\n3.750|12\n")


def test_points_between_tabs_are_in_doubt(tmp_path):
    with pytest.raises(JobError, match="may have decimals or thousands"):
        read(tmp_path, "a\ty\n3.700\t0\n3.800\t1\n")


def test_what_never_varied_is_held(tmp_path):
    source = read(tmp_path, "d,n,c,y\n2024-01-31,7,k,0\n2023-05-02,7,k,1\n")
    examples = new(tmp_path, source, "d,n,c\n1970-01-02 18:00,9,other\n")
    assert examples.x.tolist() == [[1.75, 1, 4, 0, 7, 1]]
    assert "held at its value: 1 in 'd', 1 in 'n'" in examples.notes[-1]


def test_a_class_that_the_holdout_took(tmp_path):
    _, held = request_of(job_for(tmp_path, "", holdout=0.2)).split_rows(20).values()
    content = "a,y\n" + "".join(f"{n % 7},{14 if n == held[0] else n % 2}\n" for n in range(20))
    with pytest.raises(JobError, match=r"'14'.*data\.stratify.*--task regression.*mse"):
        read(tmp_path, content, holdout=0.2)


def test_counts_with_a_rare_value_are_not_guessed_to_be_classes(tmp_path):
    content = "a,y\n" + "".join(f"{n % 7},{n % 3}\n" for n in range(18))
    assert read(tmp_path, content, loss="binary_cross_entropy").encoding.target.labels == [*"012"]
    assert read(tmp_path, content + "1,3\n", loss="binary_cross_entropy").encoding.target is None


def test_one_class_is_refused(tmp_path):
    with pytest.raises(JobError, match="every training row has the label 'k'"):
        read(tmp_path, "a,y\n1,k\n2,k\n")


@pytest.mark.parametrize(
    "cells",
    [
        ["39.1 mm", "40 mm"],
        ["5kg", "300g"],
        ["EUR 20", "EUR 5"],
        ["21 °C", "-3 °C"],
        ["-", "-", "-", "1.5"],
        ["none"] * 9 + [1, 2, 3, 4, 5],
    ],
)
def test_numbers_in_disguise_are_refused_unless_stated_categories(tmp_path, cells):
    as_target = "b,a\n" + "".join(f"{n % 3},{cell}\n" for n, cell in enumerate(cells))
    for content in column(cells), as_target:
        with pytest.raises(JobError, match=r"line 2, column 'a'.*not a number.*\"category\""):
            read(tmp_path, content, header=True)
        read(tmp_path, content, header=True, columns={"a": "category"})


@pytest.mark.parametrize("cells", [["1st", "2nd"], ["1A", "2B", "3C", "4D"], ["-", "+"]])
def test_codes_stay_categories(tmp_path, cells):
    assert read(tmp_path, column(cells)).encoding.inputs[0].kind == "category"


@pytest.mark.parametrize("labels", [["-1", "+1"], ["2.0", "10.0"]])
def test_labels_keep_a_consistent_spelling(tmp_path, labels):
    content = "a,y\n5,{}\n7,{}\n".format(*labels)
    source = read(tmp_path, content, test=f"a,y\n5,{int(float(labels[1]))}\n")
    assert (source.encoding.target.labels, values(source, "test")[1]) == (labels, [1])


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    "names", [["Orléans", "Évry"], ["Köln", "Århus"], ["Paris", "Århus"], ["Köln", "Österreich"]]
)
def test_western_text_keeps_its_letters(tmp_path, names, rows):
    source = read(tmp_path, column(names * rows).encode("cp1252"))
    assert source.encoding.inputs[0].categories == tuple(names)


def test_json_may_omit_a_key_that_training_sometimes_lacked(tmp_path):
    source = read(tmp_path, '{"a": 1, "b": 4, "y": 0}\n{"a": 2, "y": 1}\n', target="y")
    assert new(tmp_path, source, '{"a": 3}\n').x.tolist() == [[3, 4, 1]]
    with pytest.raises(JobError, match="the column 'a'"):
        new(tmp_path, source, '{"b": 3}\n')


def test_long_ids_stored_as_floats(tmp_path):
    source = read(tmp_path, column([12345678900, 12345678901], "user_id"))
    pyarrow.parquet.write_table(pa.table({"user_id": [12345678901.0, None]}), tmp_path / "new")
    assert new(tmp_path, source).columns["user_id"].tolist() == [2, 0]
