import numpy as np
import pytest

from singa_py import JobError
from tests.data.formats.readers import files, source

X, Y = np.arange(40.0).reshape(10, 4), np.arange(10) % 2


def test_x_and_y_of_several_files_are_joined(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:3], y=Y[:3])
    np.savez_compressed(tmp_path / "b.npz", X=X[3:], y=Y[3:])
    found = source(tmp_path, train="*.npz")
    assert np.array_equal(found.splits["train"].x, X) and np.array_equal(found.splits["train"].y, Y)
    np.savez(tmp_path / "c.npz", x=X[:, :2], y=Y)
    with pytest.raises(JobError, match=r"c\.npz: holds .* Save them alike"):
        source(tmp_path, train="*.npz")
    np.savez(tmp_path / "c.npz", x=X)
    assert list(found.encoding.read(files(tmp_path / "c.npz"), need_targets=False).columns) == ["x"]


def test_a_keras_file_brings_its_test_set_and_has_channels_last(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 5, 6, 3), np.uint8)
    np.savez(tmp_path / "k.npz", x_train=images[:8], y_train=Y[:8], x_test=images[8:], y_test=Y[8:])
    for data in {}, {"test": "k.npz"}:
        train, test = source(tmp_path, train="k.npz", **data).splits.values()
        assert np.array_equal(test.x, images[8:].transpose(0, 3, 1, 2))
        assert len(train) == 8 and len(train.notes) == 1 and "channels last" in train.notes[0]
    held = source(tmp_path, train="k.npz", holdout=0.5).splits
    assert len(held["test"]) == 4 and "x_test is not used" in held["train"].notes[-1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, r"holds the arrays \['arr_0', 'arr_1'\], but needs x and y"),
        ({"x": X, "y": Y.astype(object)}, "y: holds values of type object"),
        ({"x": X, "y": Y[:9]}, "y: holds 9 targets"),
        ({"x": np.where(X == 9, np.nan, X), "y": Y}, "x: row 2: nan"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(JobError, match=rf"a\.npz: {message}"):
        source(tmp_path, train="a.npz")


def test_a_truncated_file_is_named(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, y=Y)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(JobError, match=r"not a whole \.npz file"):
        source(tmp_path, train="a.npz")
