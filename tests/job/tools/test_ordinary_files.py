"""Files as people have them go from `init` to a job that loads."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from singa_py.errors import JobError
from singa_py.job import load_job
from singa_py.job.sources.sources import load_source
from singa_py.job.tools.starter import write_job


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(header, line):
    return header + "".join(line(i) + "\n" for i in range(60))


def flow(content, target="y", overrides=(), name="t.csv"):
    if content:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    said = write_job(name, target, None, Path("job.toml"), list(overrides))
    job = load_job(Path("job.toml"))
    return said, job.data, load_source(job)


def count(source):
    return sum(map(len, source.splits.values()))


@pytest.mark.parametrize("target", [lambda i: i % 2, lambda i: "pq"[i % 2], lambda i: i / 8])
def test_rows_without_a_target_are_left_out_and_counted(target):
    said, _, source = flow(lines("a,y\n", lambda i: f"{i % 7},{'' if i % 20 == 3 else target(i)}"))
    assert count(source) == 57
    assert "3 row(s) with no 'y' are left out, the first on line 5" in said


def test_every_doubtful_column_is_settled_at_once():
    def line(i):
        ticket, style = f"A/{i}" if i % 4 else 900 + i, ["1Story", "2Story", "SLvl"][i % 3]
        ticket = 7000 + 3 * i if i % 2 else ticket
        return f"{ticket},{style},${i}.5,{'unknown' if i % 9 == 1 else i * 2},{i % 2}"

    said, data, source = flow(lines("ticket,house style,fare,age,y\n", line))
    assert (data.columns["ticket"], data.columns["house style"]) == ("ignore", "category")
    assert (data.columns["fare"].strip, data.columns["age"].missing) == ("$", ("unknown",))
    assert said.count("The column") == 4
    train = source.splits["train"]
    assert train.x[:, 3].tolist() == (train.places - 1.5).tolist()


def first_input(source):
    """The first input of each row, in the file's order."""
    rows = [zip(x.places.tolist(), x.x[:, 0].tolist(), strict=True) for x in source.splits.values()]
    return [value for _, value in sorted(row for split in rows for row in split)]


def with_cells(cell, every, header="a,b,y\n"):
    """The first column counts from 20, and some of its cells are spelled as `cell`."""
    return lines(
        header, lambda i: f"{(cell if i % every == 0 else '{}').format(20 + i)},{i % 7},.{i}"
    )


@pytest.mark.parametrize("every", [1, 3, 20])
@pytest.mark.parametrize("cell", ["{} lb", "{}m2", "EUR {}", "£{}"])
def test_one_unit_is_removed_however_few_cells_have_it(cell, every):
    assert first_input(flow(with_cells(cell, every))[2]) == list(range(20, 80))


def test_an_input_s_bounds_are_read_as_their_numbers():
    def line(i):
        return f"{'<10' if i < 10 else '>=50' if i >= 50 else i},{i % 2}"

    said, _, source = flow(lines("a,y\n", line))
    assert first_input(source) == [min(max(i, 10), 50) for i in range(60)]
    assert "a bound counts as its number" in said


@pytest.mark.parametrize("cell", ["{}k", "{} months", "{}000 g"])
def test_a_unit_that_the_other_cells_may_not_share_is_named(cell):
    said, data, _ = flow(with_cells(cell, 3))
    assert data.columns == {"a": "ignore"}
    assert 'may be in another unit; if not, use { type = "number", strip = ' in said
    assert "the job" not in said


def test_two_units_are_named():
    said, data, _ = flow(with_cells("{} lb", 3).replace("23 lb", "23 kg"))
    assert data.columns == {"a": "ignore"}
    assert "Their units differ" in said


def test_a_refusal_tells_what_init_made_of_the_columns():
    with pytest.raises(JobError, match=r"no column is left.* 'a' has .* in another unit"):
        flow(lines("a,y\n", lambda i: f"{i + 1}{'k' * (i % 3 == 0)},{i % 2}"))


@pytest.mark.parametrize(
    ("target", "task"),
    [(lambda i: "pq"[i % 2], "classification"), (lambda i: i / 8, "regression")],
)
def test_init_and_its_job_prepare_a_table_once(target, task, monkeypatch):
    monkeypatch.setenv("SINGA_PY_DATA_CACHE", "cache")
    assert f"Task: {task}" in flow(lines("a,y\n", lambda i: f"{i % 7},{target(i)}"))[0]
    assert len([*Path("cache").glob("*/manifest.json")]) == 1


def test_a_fraction_is_no_unit():
    assert flow(with_cells("{}/4", 20))[1].columns["a"].missing == ("20/4", "40/4", "60/4")


@pytest.mark.parametrize(
    ("cell", "cure"), [(">{}", 'strip = ">"'), ("{}+", 'strip = "+"'), ("{}-90", "in missing")]
)
def test_a_target_s_numbers_are_not_dropped(cell, cure):
    with pytest.raises(JobError, match="bias the results") as caught:
        flow(with_cells(cell, 20, "y,a,b\n"))
    assert cure in str(caught.value)
    rule = 'data.columns.y={type="number",strip=[">","+","-90"]}'
    assert count(flow(None, overrides=[rule])[2]) == 60


def test_an_accountant_s_negative_numbers_are_named():
    with pytest.raises(JobError, match=r"'\(20\)', which may be an accountant's"):
        flow(with_cells("({})", 20).replace("\n21,", "\nnone,"))


@pytest.mark.parametrize("key", ["missing=[-999]", 'columns.a={type="number",missing=[-999]}'])
def test_a_code_for_a_gap_may_be_given_as_a_number(key):
    source = flow(with_cells("-999.0", 6), overrides=[f"data.{key}"])[2]
    assert source.encoding.inputs[0].has_flag
    assert min(first_input(source)) == 21


@pytest.mark.parametrize(("row", "target"), [("{a},{y}", "1"), ("{y} 1:{a}", None)])
def test_classes_that_float64_cannot_tell_apart(row, target):
    source = flow(lines("", lambda i: row.format(a=i % 7, y=2**55 + i % 2)), target)[2]
    assert source.encoding.target.labels == [str(2**55), str(2**55 + 1)]


@pytest.mark.parametrize("target", ["y", "-1"])
def test_arff(target):
    head = "% Birds\n\n@RELATION birds\n@attribute a real\n@attribute y {u,v}\n@data\n"
    source = flow(lines(head, lambda i: f"{i},{'uv'[i % 2]}"), target)[2]
    assert (source.encoding.names, source.encoding.target.labels) == (["a", "y"], ["u", "v"])


def test_cells_of_many_lines():
    cells = ['""p""\n' * 25_000, "q\n"]  # matching the whole cell for each line took minutes
    content = lines("a,b,y\n", lambda i: f'"{cells[i != 30]}","u\nv{i % 2}",{i % 2}')
    said, _, source = flow(content, overrides=["data.holdout=0.02"])
    assert [len(x) for x in source.encoding.inputs[0].categories] == [99_999, 1]
    assert (count(source), "empty row" in said) == (60, False)


def test_a_quoted_key():
    content = lines("a.b = c,y\n", lambda i: f"{i % 3},{i % 2}")
    _, data, _ = flow(content, overrides=['data.columns."a.b = c"="category"'])
    assert data.columns == {"a.b = c": "category"}


def test_a_name_wins_over_a_position():
    content = lines("land,2001,2002\n", lambda i: f"{'uv'[i % 2]},{i % 7}.5,{i}.25")
    _, data, source = flow(content, "2001")
    assert (data.target, source.encoding.target_field.name, count(source)) == ("2001", "2001", 60)


@pytest.mark.parametrize("overrides", [[], ['data.separator=" "']])
def test_runs_of_blanks_separate(overrides):
    _, _, source = flow(lines("", lambda i: f'{i}.5   {i % 4}\t"a b{i % 2}"'), "0", overrides)
    assert [field.categories for field in source.encoding.inputs] == [(), ("a b0", "a b1")]


@pytest.mark.parametrize(
    ("last", "overrides"), [("sum,3,1", []), ("sum,174,30", ["data.check_totals=false"])]
)
def test_a_last_row_that_begins_like_totals(last, overrides):
    content = lines("op,a,y\n", lambda i: f"{'uv'[i % 2]},{i % 7},{i % 2}") + last
    assert count(flow(content, overrides=overrides)[2]) == 61


@pytest.mark.parametrize("name", ["ARROW1", "GIF89a", "%PDF-", "BM", "MZ", "ID3", "PAR1"])
def test_a_header_that_begins_like_a_binary_format(name):
    assert flow(lines(f"{name},y\n", lambda i: f"{i % 7},{i % 2}"))[2].encoding.names == [name, "y"]


def test_a_folder_of_parts_with_a_column_in_its_names():
    for label in "pq":
        (folder := Path(f"out/y={label}")).mkdir(parents=True)
        pyarrow.parquet.write_table(pa.table({"a": [5, 7] * 5}), folder / "part-0.snappy.parquet")
    Path("out/_SUCCESS").touch()
    _, _, source = flow(None, name="out")
    assert (source.encoding.target.labels, count(source)) == (["p", "q"], 20)


def test_a_gzipped_text():
    assert flow(gzip.compress(b"to be, or not\n" * 99), None, name="a.txt.gz")[1].format == "text"


def test_libsvm_quantities_need_no_task():
    assert "Task: regression" in flow(lines("", lambda i: f"{i}.5 1:{i} 3:1"), None, name="a")[0]


def test_a_latin_1_folder_under_an_ascii_locale():
    (folder := Path(os.fsdecode(b"donn\xe9es"))).mkdir()
    (folder / "t.csv").write_bytes(lines("a,thé\n", lambda i: f"{i % 7},{'éa'[i % 2]}").encode())
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in "init t.csv --target thé", "train job.toml --set train.steps=2", "eval runs/job":
        words = [sys.executable, "-m", "singa_py", *command.split()]
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
    assert b"accuracy" in done.stdout
