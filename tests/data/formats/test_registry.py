import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import singa_py
from singa_py.data.formats import registry
from singa_py.data.formats.registry import FORMATS
from singa_py.errors import JobError
from singa_py.job.spec.schema import Data
from tests.data.formats.readers import job

USE_THE_TOY = """
import json, pathlib, sys
import singa_py
from singa_py.job.tools.starter import write_job

overrides = ["data.header=true", "data.format=toy"]
write_job("train.toy", None, None, pathlib.Path("job.toml"), overrides)
result = singa_py.train("job.toml", "run", threads=1)
predicted = singa_py.load("run").predict("new.toy").values.tolist()
heavy = sorted({"PIL", "pyarrow", "google.protobuf"} & set(sys.modules))
pathlib.Path("found.json").write_text(json.dumps([result["test"], predicted, heavy]))
"""


def test_a_new_format_takes_one_file_and_one_row(tmp_path):
    """In a copy of the package, as the types of jobs and run folders are fixed on import."""
    package = tmp_path / "singa_py"
    shutil.copytree(Path(singa_py.__file__).parent, package)
    table = package / Path(registry.__file__).relative_to(Path(singa_py.__file__).parent)
    shutil.copy(Path(__file__).with_name("toy.py"), table.parent)
    row = 'Format("toy files", toy.load, toy.ToyEncoding, endings=(".toy",), keys=("header",))'
    added = f'from singa_py.data.formats import toy\nFORMATS = {{\n    "toy": {row},'
    table.write_text(table.read_text().replace("FORMATS = {", added))

    def write(name, rows):
        (tmp_path / name).write_text("\n".join(["a header", *map(json.dumps, rows)]))

    write("train.toy", [{"x": [i % 2, i % 7], "y": i % 2} for i in range(100)])
    write("new.toy", [{"x": [1, 3]}, {"x": [0, 3]}, {"x": [1, 0]}])
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", USE_THE_TOY], cwd=tmp_path, env=environment, check=True)
    test, predicted, heavy = json.loads((tmp_path / "found.json").read_text())
    assert (test["count"], test["accuracy"], predicted) == (20, 1, [1, 0, 1])
    assert heavy == [], "only the formats that need these libraries may import them"


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_agrees_with_the_schema_and_its_loader(name):
    row = FORMATS[name]
    assert set(row.required) <= set(row.keys) <= set(Data.__struct_fields__)
    assert row.encoding.__struct_config__.tag == name
    inspect.signature(row.load).bind("request", **dict.fromkeys(row.keys))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"format": "text"}, "data.context: missing"),
        ({"context": 3}, 'data.context: needs data.format = "text"'),
        ({"format": "text", "context": 3, "header": True}, "data.header: is for CSV files"),
        ({"format": "kvfile", "shape": [1], "delimiters": ","}, 'needs data.format = "textfile"'),
        ({"format": "textfile", "shape": [1], "separator": ","}, "data.separator: .*delimiters"),
        ({"train": {"x": "x", "y": "y"}, "resize": 4}, "data.resize: is for picture files"),
    ],
)
def test_keys_go_with_their_formats(tmp_path, data, message):
    with pytest.raises(JobError, match=message):
        job(tmp_path, {"train": "a"} | data)


def test_a_recognised_format_may_be_named_beside_keys_that_it_ignores(tmp_path):
    assert job(tmp_path, {"train": "a", "format": "libsvm", "target": 0}).data.target == 0
