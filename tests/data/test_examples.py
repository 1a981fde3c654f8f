import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest

from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.fingerprints import fingerprint
from singa_py.data.forms import class_labels, regression_targets
from singa_py.errors import JobError


def examples(y, x=None):
    y = np.array(y)
    y = y.astype(np.float32) if y.dtype.kind == "f" else y
    x = np.zeros((len(y), 1), np.float32) if x is None else x
    files = {name: DataFile(Path(f"{name}.npy"), f"key.{name}") for name in "xy"}
    return Examples({"x": x, "y": y}, files, np.arange(len(y)), "row")


@pytest.mark.parametrize("y", [[2, 0], [[2], [0]], [2.0, -0.0]])
def test_class_labels(y):
    labels = class_labels(examples(y), 3)
    assert (labels.tolist(), labels.dtype) == ([2, 0], np.int64)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 3, 7], r"row 1: the label 3 is out of range.* 0 to 2\..* last layer 8 units"),
        ([0, -1], r"row 1: the label -1 is out of range.* Number the classes from 0\.$"),
        ([0, 0.1], r"row 1: the label 0\.1 is not a whole number"),
        ([[0, 1], [1, 0]], r"each example has targets of shape \(2,\)"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(JobError, match=rf"^key\.y: y\.npy: {message}"):
        class_labels(examples(y), 3)


def test_a_subset_names_the_row_of_the_file():
    with pytest.raises(JobError, match="row 2: the label 9"):
        class_labels(examples([0, 1, 9]).take(np.array([2])), 3)


def test_regression_targets():
    targets = regression_targets(examples([3, -1]), 1)
    assert (targets.tolist(), targets.dtype) == ([[3], [-1]], np.float32)
    with pytest.raises(JobError, match=r"has 1 target value.* the model has 2 output"):
        regression_targets(examples([3, -1]), 2)


def test_the_fingerprint_is_fixed_since_run_folders_store_it():
    hashed = b"uint8(1, 2)\x01\x02float64(1, 1)" + struct.pack("<d", 5)
    assert fingerprint(examples([5], np.uint8([[1, 2]]))) == hashlib.sha256(hashed).hexdigest()
