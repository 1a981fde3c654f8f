"""Large arrays and texts are mapped from the data cache, with the values that small ones have."""

import gzip
import hashlib
import tracemalloc

import numpy as np
import pytest

from singa_py import JobError, mapped
from singa_py.data import examples, shared
from singa_py.data.formats import arrays, text
from singa_py.job import prepare
from singa_py.mapped import mapping_of
from tests.data.formats.readers import job
from tests.reference import normal

X, Y = normal(0, 60, 5, 2, 3), np.arange(60) % 2
EMBEDDING = {"layers": [{"type": "embedding", "units": 2}], "units": 200}
PROGRAM = """
import numpy as np
def data(root):
    return {"train": {"x": np.load(root / "x.npy"), "y": np.load(root / "y.npy")}}
"""
ARRAYS = {"train": {"x": "x.npy", "y": "y.npy"}}
CASES = {
    "float32": (X, Y, ARRAYS, {}),
    "fortran order": (np.asfortranarray(X), Y.astype(np.uint8), ARRAYS, {}),
    "integers": ((100 * X).astype(">i2"), Y.astype(float), ARRAYS | {"stratify": True}, {}),
    "float64": (X + np.float64(1e9), X[:, 0, :, 0] + np.float64(1e9), ARRAYS, {"loss": "mse"}),
    "npz": (X, Y, {"train": ["both.npz", "both.npz"]}, {}),
    "python": (X, Y, {"python": "data.py:data"}, {}),
    "text": (X, Y, {"train": "text.gz", "format": "text", "context": 7}, EMBEDDING),
}


@pytest.fixture
def all_is_large(monkeypatch):
    def patch():
        monkeypatch.setattr(shared, "_LEAST_SHARED_BYTES", 1)
        monkeypatch.setattr(mapped, "_LEAST_MAPPED_BYTES", 1)
        monkeypatch.setattr(arrays, "_CHUNK", 7)
        monkeypatch.setattr(text, "_BLOCK", 5)

    return patch


@pytest.mark.parametrize(("x", "y", "data", "model"), CASES.values(), ids=CASES)
def test_mapped_data_equals_data_in_memory(tmp_path, all_is_large, x, y, data, model):
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    np.savez_compressed(tmp_path / "both.npz", x=x, y=y)
    (tmp_path / "data.py").write_text(PROGRAM)
    letters = "".join(map(chr, range(0x400, 0x490)))
    (tmp_path / "text.gz").write_bytes(gzip.compress(f"{letters}ab\r\nc\r".encode() * 3))
    stated = job(tmp_path, data | {"holdout": 0.25}, **model)
    small = prepare(stated)
    all_is_large()
    large = prepare(stated)
    assert large.record == small.record
    assert large.summary.describe() == small.summary.describe()
    for split, dataset in large.data.items():
        for name, column in dataset.columns.items():
            assert mapping_of(column) is not None, (split, name)
            np.testing.assert_array_equal(column, small.data[split].columns[name], strict=True)


def test_the_ids_of_a_text_take_a_byte_and_have_the_fingerprint_of_int64(tmp_path):
    (tmp_path / "a.txt").write_text("abcab")
    training = prepare(
        job(tmp_path, {"train": "a.txt", "format": "text", "context": 2}, **EMBEDDING)
    )
    assert training.data["train"].columns["x"].itemsize == 1
    assert training.summary.describe()["columns"]["x"]["dtype"] == "int64"
    stream = b"".join(b"int64(4,)" + np.int64(x).tobytes() for x in ([0, 1, 2, 0], [1, 2, 0, 1]))
    assert training.summary.fingerprints["train"] == hashlib.sha256(stream).hexdigest()


def test_a_large_array_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "_LEAST_SHARED_BYTES", 1 << 20)
    monkeypatch.setattr(arrays, "_CHUNK", 1 << 14)
    monkeypatch.setattr(mapped, "CHUNK_VALUES", 1 << 14)
    x = np.ones((4000, 2, 20, 50), np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", np.arange(len(x)) % 2)
    stated = job(tmp_path, ARRAYS | {"holdout": 0.5})
    prepare(stated)  # loads the kernels
    tracemalloc.start()
    prepare(stated)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_a_large_array_that_a_program_holds_is_converted_in_memory(all_is_large):
    all_is_large()
    floats = examples.converted(Y, np.float32)
    assert mapping_of(floats) is None
    np.testing.assert_array_equal(floats, Y.astype(np.float32), strict=True)


def test_values_that_change_between_two_readings_are_refused(all_is_large):
    all_is_large()
    readings = iter(np.arange(8.0).reshape(2, 1, 4))
    with pytest.raises(JobError, match="changed while it was being read"):
        shared.shared((4,), np.float32, lambda: next(readings))
