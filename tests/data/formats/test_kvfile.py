"""KVFiles and checkpoints, against bytes that are put together here without protobuf."""

import gzip
import io
import random
import struct
import tracemalloc

import numpy as np
import pytest

from singa_py.data.files import DataFile
from singa_py.data.formats.singa import records
from singa_py.data.formats.singa.blobs import read_blobs
from singa_py.data.formats.singa.kvfile import write_records
from singa_py.data.formats.singa.stores import KvFileEncoding
from singa_py.errors import JobError

PIXELS = b"\x08\x02\x08\x02\x10\x07\x1a\x04\x00\x01\x80\xff"
FLOATS = b"\x10\xac\x02\x22\x10" + struct.pack("<4f", 0.5, -1, 2, 3)


def entry(value, key=b"00000000"):
    return struct.pack("<Q", len(key)) + key + struct.pack("<Q", len(value)) + value


def saved(folder, content):
    (folder / "store.bin").write_bytes(content)
    return DataFile(folder / "store.bin", "DATA")


def read(folder, content):
    return KvFileEncoding(shape=(2, 2), labelled=True).read([saved(folder, content)], True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_pixels_stay_bytes(tmp_path, pack):
    examples = read(tmp_path, pack(entry(PIXELS) + entry(PIXELS[6:], b"") + entry(b"")))
    assert examples.x.dtype == np.uint8 and examples.x.tolist() == [[[0, 1], [128, 255]]] * 2
    assert examples.y.tolist() == [7, 0]


@pytest.mark.parametrize("most_uncached", [0, 1000])
def test_floats_beat_pixels_and_may_follow_them(tmp_path, monkeypatch, most_uncached):
    monkeypatch.setattr(records, "_MOST_UNCACHED_BYTES", most_uncached)
    examples = read(tmp_path, entry(PIXELS) + entry(PIXELS + FLOATS))
    assert examples.x.reshape(2, 4).tolist() == [[0, 1, 128, 255], [0.5, -1, 2, 3]]
    assert examples.y.tolist() == [7, 300]
    assert examples.x.flags.writeable == bool(most_uncached)  # or else it is mapped


def test_the_bytes_that_are_written():
    pixels, floats = np.array([[0, 1], [128, 255]], np.uint8), np.array([0.5, -1, 2, 3])
    write_records(out := io.BytesIO(), [(pixels, 7), (floats, None)])
    assert out.getvalue() == entry(PIXELS) + entry(b"\x08\x04" + FLOATS[3:], b"00000001")


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (struct.pack("<Q", 2**63), "row 1, at byte 36: a key of 9,223,.* not a KVFile"),
        (struct.pack("<QQ", 0, 2**40), "row 1, at byte 36: a record of 1,099,.* too large"),
        (bytes(64), "the record is empty, and more follows"),
        (entry(b"\x1a\x03abc"), r"row 1: the record has 3 value.* \[2, 2\] takes 4"),
        (entry(b"\x1a\x7fabc"), "row 1: the record is damaged"),
        (entry(b"\x22\x03abc"), "row 1: the record's floats are damaged"),
        (entry(b"\x22\x10" + b"\xff" * 16), "row 1: the record holds NaN"),
    ],
    ids=["key", "value", "zeros", "count", "message", "floats", "nan"],
)
def test_refusals(tmp_path, tail, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, entry(PIXELS) + tail)


def test_a_file_that_is_cut_anywhere_inside_a_record_is_refused(tmp_path):
    with pytest.raises(JobError, match="holds no records"):
        read(tmp_path, b"")
    for kept in range(1, len(entry(PIXELS))):
        with pytest.raises(JobError, match="row 1, at byte 36: the file is cut off"):
            read(tmp_path, entry(PIXELS) + entry(PIXELS)[:kept])


def damaged(content, times):
    draw = random.Random(0)
    for _ in range(times):
        changed = bytearray(content)
        for _ in range(draw.randint(1, 3)):
            at, extreme = draw.randrange(len(content)), struct.pack("<Q", 1 << draw.randrange(64))
            new = draw.choice([b"", draw.randbytes(1), draw.randbytes(1), extreme])
            changed[at : at + draw.choice([len(new), len(new), 0, 5])] = new
        yield bytes(changed)


def test_fuzzed_stores_are_read_or_refused_in_little_memory(tmp_path):
    whole, outcomes = entry(PIXELS) + entry(FLOATS) + entry(PIXELS), set()
    read(tmp_path, whole)
    tracemalloc.start()
    try:
        for content in damaged(whole, 1500):
            try:
                x = read(tmp_path, content).x
                assert x.shape[1:] == (2, 2) and len(x) <= 3 and np.isfinite(x).all()
                outcomes.add("read")
            except JobError as error:
                assert "memory" not in str(error).removeprefix(f"DATA: {tmp_path}")
                outcomes.add("refused")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert outcomes == {"read", "refused"}


def checkpoint(shape=b"\x08\x02\x08\x02"):
    blobs = shape + b"\x12" + FLOATS[4:], b"\x08\x01\x12\x04" + struct.pack("<f", 9)
    lists = b"\x18\x00\x18\x05" + b"\x22\x040#w1" + b"\x22\x02b1"
    return lists + b"".join(b"\x2a" + bytes([len(blob)]) + blob for blob in blobs)


def test_a_checkpoint(tmp_path):
    arrays = read_blobs(saved(tmp_path, checkpoint()))
    assert {name: x.tolist() for name, x in arrays.items()} == {
        "w1": [[0.5, -1], [2, 3]],
        "b1": [9],
    }


def test_bad_checkpoints(tmp_path):
    for kept in range(len(checkpoint())):
        with pytest.raises(JobError, match="cut off"):
            read_blobs(saved(tmp_path, checkpoint()[:kept]))
    with pytest.raises(JobError, match=r"'w1' has the shape \(2147483647, 2147483647\), but 16"):
        read_blobs(saved(tmp_path, checkpoint(b"\x08\xff\xff\xff\xff\x07" * 2)))
    with (file := saved(tmp_path, b"")).path.open("wb") as sparse:
        sparse.truncate(2**31)
    with pytest.raises(JobError, match="takes 2,147,483,648 bytes"):
        read_blobs(file)
    for content in damaged(checkpoint(), 300):
        try:
            assert sum(x.size for x in read_blobs(saved(tmp_path, content)).values()) <= 5
        except JobError:
            continue
