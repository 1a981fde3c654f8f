import gzip
import io
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.data.files import DataFile
from singa_py.data.fingerprints import fingerprint
from singa_py.data.formats import arrays
from singa_py.data.formats.arrays import read_arrays
from singa_py.errors import JobError

X = np.arange(24).reshape(4, 2, 3)
Y = np.array([1, 0, 2, 1])


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asarray(array), version)
    return stream.getvalue()


def idx_header(code, *shape):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def idx(array, code=0x08, dtype="u1"):
    return idx_header(code, *array.shape) + array.astype(dtype).tobytes()


def read(folder, x, y=None):
    (folder / "x").write_bytes(x)
    (folder / "y").write_bytes(y or npy(Y))
    return read_arrays(DataFile(folder / "x", "key.x"), DataFile(folder / "y", "key.y"))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK", 5)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
def test_every_idx_type(tmp_path, pack, code, dtype):
    x = X if code == 8 else X - 7
    examples = read(tmp_path, pack(idx(x, code, dtype)), pack(idx(Y, code, dtype)))
    assert examples.x.tolist() == x.tolist()
    assert examples.x.dtype == (np.uint8 if code == 8 else np.float32)
    assert examples.y.tolist() == Y.tolist()
    assert examples.y.dtype == (np.float32 if code > 12 else np.int64)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["i1", ">u2", "<i8", "u8", "f2", ">f4", "<f8", "longdouble"])
def test_npy_storage_leaves_no_trace(tmp_path, dtype, order):
    examples = read(tmp_path, npy(X.astype(dtype, order=order)), npy(Y.astype(dtype)[:, None]))
    assert examples.x.tolist() == X.tolist()
    assert examples.x.dtype == np.float32
    assert examples.x.flags.c_contiguous
    assert fingerprint(examples) == fingerprint(read(tmp_path, idx(X, 12, ">i4"), idx(Y)))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_vector_of_booleans_is_one_input_an_example(tmp_path, version):
    examples = read(tmp_path, gzip.compress(npy(Y > 0, version)))
    assert examples.x.tolist() == [[1], [0], [1], [1]]
    assert examples.x.dtype == np.float32


def spoiled(value, order="C"):
    x = X.astype(float, order=order)
    x[2, 1, 0] = value
    return npy(x)


REFUSED = {
    "empty": (b"", "the file is empty"),
    "text": (b"1,2,3\n", "neither an IDX nor a .npy file"),
    "short idx header": (idx(X)[:9], "truncated inside its IDX header"),
    "short npy header": (npy(X)[:30], "header is truncated or damaged"),
    "short idx": (idx(X)[:-1], "too short for the (4, 2, 3) array of uint8"),
    "short npy": (npy(X)[:-1], "too short for the (4, 2, 3) array of int64"),
    "short gzip": (gzip.compress(idx(X), mtime=0)[:-3], "gzip data is truncated or damaged"),
    "wrong checksum": (gzip.compress(idx(X), mtime=0)[:-8] + bytes(8), "CRC check failed"),
    "trailing bytes": (idx(X) + b"\0", "more bytes follow"),
    "absurd": (idx_header(8, *[2**32 - 1] * 3), "too short"),
    "absurd gzip": (gzip.compress(idx_header(8, 2**31, 2**31), mtime=0), "too short"),
    "no rows": (npy(np.zeros((0, 3))), "holds no examples"),
    "no axes": (npy(3.0), "holds no examples"),
    "objects": (npy([{}, {}]), "type object, not real numbers"),
    "complex": (npy(X * 1j), "type complex128, not real numbers"),
    "nan": (spoiled(np.nan), "row 2: nan is not a finite float32"),
    "inf in fortran order": (spoiled(-np.inf, "F"), "row 2: -inf is not a finite float32"),
    "overflow": (spoiled(1e39), "row 2: 1e+39 is not a finite float32"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusal_names_key_file_and_cause(tmp_path, content, message):
    with pytest.raises(JobError) as caught:
        read(tmp_path, content)
    assert str(caught.value).startswith(f"key.x: {tmp_path / 'x'}: ")
    assert message in str(caught.value)


def test_counts_must_agree(tmp_path):
    with pytest.raises(JobError, match=r"key\.y: .* holds 3 targets, but .* holds 4 examples"):
        read(tmp_path, npy(X), npy(Y[:3]))


def test_an_array_larger_than_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 9)
    with pytest.raises(JobError, match="needs 96 bytes of memory, and this machine has 81"):
        read(tmp_path, npy(X))


@pytest.mark.parametrize(
    ("make", "message"),
    [(str, "no such file"), (os.mkdir, "not a regular file"), (os.mkfifo, "not a regular file")],
)
def test_only_files_are_opened(tmp_path, make, message):
    file = DataFile(tmp_path / "x", "key")
    make(file.path)
    with pytest.raises(JobError, match=message):
        read_arrays(file, file)


@pytest.mark.parametrize("content", [npy(X), idx(X), gzip.compress(idx(X), mtime=0)], ids=len)
@given(position=st.integers(0, 79), byte=st.integers(0, 255))
def test_a_changed_byte_never_crashes(tmp_path_factory, content, position, byte):
    changed = bytearray(content)
    changed[position % len(changed)] = byte
    try:
        examples = read(tmp_path_factory.mktemp("changed"), changed)
    except JobError:
        return
    assert examples.x.size == X.size
