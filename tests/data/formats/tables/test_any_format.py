"""JSON, ARFF and data frames, and one model from the same values in any format."""

import json

import arff
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import singa_py
from singa_py.data.formats.tables.readers import opening
from singa_py.errors import JobError
from tests.data.formats import readers
from tests.data.formats.tables.tables import read, values


def frame(rows=40):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": rng.normal(size=rows).round(6),
            "count": pd.array(rng.integers(0, 10**6, rows), "Int64"),
            "kind": pd.Categorical(rng.choice(["a, b", "it's", "née", "50%"], rows)),
            "flag": rng.random(rows) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9999, rows), "h"),
            "shop": rng.integers(10**11, 10**11 + 12, rows),
            "w": rng.integers(1, 9, rows) / 4,
            "y": rng.choice(["no", "yes"], rows),
        }
    )
    table.loc[[1, 7], ["size", "count", "kind", "day"]] = None
    return table.set_axis(range(100, 100 + rows))


def to_arff(table, path):
    types = {"size": "REAL", "count": "INTEGER", "y": ["no", "yes"]}
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    attributes = [(name, types.get(name, "STRING")) for name in table]
    path.write_text(arff.dumps({"relation": "r", "attributes": attributes, "data": cells}), "utf-8")


def to_json(**options):
    return lambda table, path: table.to_json(path, date_format="iso", **options)


WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path, index=False),
    "jsonl": to_json(orient="records", lines=True),
    "json": to_json(orient="records", indent=2),
    "columns.json": to_json(),
    "index.json": to_json(orient="index", indent=1),
    "split.json": to_json(orient="split"),
    "table.json": to_json(orient="table", index=False),
    "json.gz": to_json(orient="records"),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "arff": to_arff,
}


class Stream:
    """Any library's table that offers Arrow's interface. Its categories are as polars has them."""

    def __init__(self, table):
        table = pa.Table.from_pandas(table, preserve_index=False)
        kind = table["kind"].cast(pa.dictionary(pa.uint32(), pa.string_view()))
        self.__arrow_c_stream__ = table.set_column(2, "kind", kind).__arrow_c_stream__


def test_the_same_values_give_the_same_model_and_predictions(tmp_path):
    table = frame()
    splits = {"pandas": table, "objects": table.astype(object), "arrow": Stream(table)}
    for ending, write in WRITERS.items():
        write(table, path := tmp_path / f"table.{ending}")
        splits[ending] = path
    keys = {"target": "y", "group": "shop", "weight": "w", "holdout": 0.25}
    results = {
        name: singa_py.train(
            readers.table(tmp_path, {"train": split, **keys}, layers=()),
            tmp_path / "runs" / name,
            threads=1,
        )
        for name, split in splits.items()
    }
    found = {name: (own["digest"], own["test"]) for name, own in results.items()}
    assert found == dict.fromkeys(splits, found["csv"])
    run = singa_py.load(tmp_path / "runs" / "xlsx")
    assert run._description.encoding.width == 2 + 2 + 5 + 2 + 5
    expected, scores = run.predict(splits["csv"]).probabilities, run.evaluate(splits["csv"])
    for data in [*splits.values(), table.to_dict("records")]:
        assert run.predict(data).probabilities.tolist() == expected.tolist()
        assert run.evaluate(data)["loss"] == scores["loss"]


ROWS = [{"a": i / 2, "b": "x]}, {" * (i % 2), "y": i % 2} for i in range(50)]


@pytest.mark.parametrize("chunk", [7, 64, 1000])
def test_an_array_is_read_in_pieces(tmp_path, monkeypatch, chunk):
    expected = values(read(tmp_path, "\n".join(map(json.dumps, ROWS))))
    monkeypatch.setattr(opening, "CHUNK_BYTES", chunk)
    for text in json.dumps(ROWS) + " " * chunk, json.dumps({"n": 50, "data": ROWS}, indent=chunk):
        source = read(tmp_path, text)
        assert values(source) == expected and source.splits["train"].place(49) == "row 50"


def test_sequences_may_be_an_array_too(tmp_path):
    (tmp_path / "a.json").write_text('[\n{"x": [1, 2], "y": 0},\n{"x": [3], "y": 1}\n]')
    train = readers.source(tmp_path, train="a.json", format="sequences").splits["train"]
    assert train.ragged("x").values.tolist() == [1, 2, 3] and train.place(1) == "row 2"


ARFF = """% A comment
@RELATION two words

@attribute\t'the size'\tinteger
@ATTRIBUTE kind{ 'a b' , c }
@attribute when DATE "yyyy-MM-dd"
@attribute y {no,yes}
@data
"""


def test_arff_dense_and_sparse(tmp_path):
    rows = [
        "1.5 , 'a b', \"2024-01-02\", no % a remark",
        "",
        "% 9,c,?,no",
        "?,c,?,yes",
        "{2 2024-03-04}",
        "{0 7, 1 c, 2 '2024-05-06', 3 yes}",
    ]
    source = read(tmp_path, ARFF + "\r\n".join(rows))
    clean = "1.5,a b,2024-01-02,no\n,c,,yes\n0,a b,2024-03-04,no\n7,c,2024-05-06,yes"
    assert values(source) == values(read(tmp_path, "the size,kind,when,y\n" + clean))
    assert source.encoding.names == ["the size", "kind", "when", "y"]
    assert list(source.splits["train"].places) == [9, 12, 13, 14]


REFUSED = {
    "truncated": ('[{"a": 1, "y": 0}, {"a": 2, ', "row 2 of its array is not valid JSON"),
    "never closed": ('[{"a": 1, "y": 0}', "after row 1, its array has neither a comma nor"),
    "two arrays": ('[{"a": 1, "y": 0}]\n[{"a": 2, "y": 1}]', "after row 1"),
    "lists": ("[[1, 0], [2, 1]]", "row 1 .* is not a JSON object"),
    "empty": ("[ ]\n", "holds no examples"),
    "nested deeply": ("[" * 100_000, "row 1 of its array is not valid JSON"),
    "no rows": (ARFF, "has a header but no examples"),
    "short": (ARFF + "1,c,no", "line 9 .* has 3 cell.*4 attributes"),
    "open quote": (ARFF + "1,'c,?,no", "line 9 .* is not a row of ARFF"),
    "a weight": (ARFF + "1,c,?,no,{2}", "a column of their own, for data.weight"),
    "an index": (ARFF + "{4 1}", "has the index 4, past its 4 attributes"),
    "relational": ("@relation r\n@attribute bag relational\n@data\n", "line 2 .* is no @attribute"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, content)
