import hashlib
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from singa_py.errors import JobError
from singa_py.run import digest, read_tensors

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_digest_is_the_documented_hash():
    stream = b'["a", "int64", []]' + struct.pack("<q", 7)
    stream += b'["b", "float32", [2, 3]]' + struct.pack("<6f", *range(6))
    stream += b'["c", "float32", [0, 3]]'
    tensors = {"b": MATRIX, "c": MATRIX[:0], "a": np.array(7, np.int64)}
    assert digest(tensors) == hashlib.sha256(stream).hexdigest()


@pytest.mark.parametrize(
    "same", [np.asfortranarray(MATRIX), MATRIX.astype(">f4"), MATRIX.repeat(2, axis=1)[:, ::2]]
)
def test_digest_ignores_memory_layout(same):
    assert digest({"w": same}) == digest({"w": MATRIX})


@pytest.mark.parametrize(
    "other",
    [
        {"v": MATRIX},
        {"w": MATRIX.reshape(3, 2)},
        {"w": MATRIX.view(np.int32)},
        {"w": np.where(MATRIX == 0, np.float32(-0.0), MATRIX)},
    ],
)
def test_digest_sees_name_shape_dtype_and_every_bit(other):
    assert digest(other) != digest({"w": MATRIX})


def test_reads_a_file_from_another_library(tmp_path):
    tensors = {"w": MATRIX, "half": MATRIX.astype(np.float16), "count": np.array(3)}
    safetensors.numpy.save_file(tensors, tmp_path / "w", {"format": "pt"})
    assert digest(read_tensors(tmp_path / "w")) == digest(tensors)


def one_tensor_file(dtype, shape, size):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(size)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a whole safetensors file"),
        (b"PK\x03\x04 as torch.save writes", "not a whole safetensors file"),
        (one_tensor_file("F32", [2], 8)[:-1], "not a whole safetensors file"),
        (one_tensor_file("F32", [2**40], 8), "not a whole safetensors file"),
        (one_tensor_file("F8_E5M2", [2], 2), "'w' has the unsupported dtype F8_E5M2"),
        (safetensors.numpy.save({"w": MATRIX}, {"singa_py_format": "5"}), "Upgrade singa-py"),
    ],
    ids=["empty", "zip", "truncated", "huge shape", "float8", "newer"],
)
def test_unusable_file_is_refused(tmp_path, content, reason):
    path = tmp_path / "weights"
    path.write_bytes(content)
    with pytest.raises(JobError, match=reason) as refusal:
        read_tensors(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), (".", "Is a directory")])
def test_unreadable_file_is_refused(tmp_path, name, reason):
    with pytest.raises(JobError, match=rf"model\.init_from: cannot read .*{reason}"):
        read_tensors(tmp_path / name)
