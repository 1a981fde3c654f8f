"""Labelled images as KVFiles."""

import errno
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from singa_py.data.formats.singa.stores import KvFileEncoding
from singa_py.errors import JobError
from singa_py.job.tools import conversion
from singa_py.job.tools.conversion import convert_data
from tests.data.formats.readers import files

X = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
Y = np.arange(12, dtype=np.uint8) % 3
OUT = Path("out/train.bin")


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.transpose(0, 2, 3, 1).astype(np.int32))
    Path("y.idx").write_bytes(b"\0\0\x08\x01\0\0\0\x0c" + Y.tobytes())
    np.savez("a.npz", x_train=X[:2], y_train=Y[:2], x_test=X, y_test=Y)
    for number, batch in enumerate(np.split(np.column_stack([Y, X.reshape(12, -1)]), 2)):
        batch.tofile(f"batch_{number}.bin")


def read(path, shape=(3, 32, 32)):
    return KvFileEncoding(shape=shape, labelled=True).read(files(Path(path)), True)


@pytest.mark.parametrize(
    ("names", "split"), [(["x.npy", "y.idx"], None), (["a.npz"], "test"), (["batch_*.bin"], None)]
)
def test_arrays_keep_their_order(names, split):
    said = convert_data(names, OUT, mean=Path("mean.bin"), split=split)
    assert "12 record(s) of shape [3, 32, 32], with labels 0 to 2, in the order given" in said
    examples = read(OUT)
    assert examples.x.dtype == np.uint8 and (examples.x == X).all() and (examples.y == Y).all()
    np.testing.assert_array_equal(read("mean.bin").x, [X.mean(0).astype(np.float32)])


def test_sorted_arrays_are_shuffled_by_the_seed():
    np.savez("sorted.npz", x=np.arange(12) + 0.5, y=np.sort(Y))
    orders = []
    for number, options in enumerate([{}, {}, {"seed": 1}, {"shuffle": False}]):
        convert_data(["sorted.npz"], Path(f"{number}.bin"), **options)
        examples = read(f"{number}.bin", (1,))
        assert (examples.x.ravel() // 4 == examples.y).all()
        orders.append(examples.x.ravel().tolist())
    assert orders[0] == orders[1] != orders[2] != orders[3] == sorted(orders[0]) != orders[0]


def test_folders_share_their_class_numbers():
    names = ["ant", "bee", "cat"]
    folders = {"train": range(12), "test": [2], "more": [1, 2]}
    for split, rows in folders.items():
        for row in rows:
            (folder := Path(split, names[Y[row]])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(X[row].transpose(1, 2, 0)).save(folder / f"{row}.png")
    convert_data(["train"], OUT)
    train = read(OUT)
    assert {x.tobytes(): y for x, y in zip(train.x, train.y, strict=True)} == {
        x.tobytes(): y for x, y in zip(X, Y, strict=True)
    }
    assert train.y.tolist() != sorted(Y)
    convert_data(["test"], Path("out/test.bin"), resize=4)
    assert read("out/test.bin", (3, 4, 4)).y.tolist() == [2]
    assert Path("out/classes.txt").read_text().split() == names
    convert_data(["more"], Path("more.bin"))
    with pytest.raises(JobError, match=r"classes\.txt: does not list the class 'ant'"):
        convert_data(["train"], Path("train.bin"))


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["x.npy"], {}, "the images and then their labels"),
        (["y.idx", "x.npy"], {}, "Give the images first"),
        (["gone"], {}, "no such file or folder"),
        (["a.npz"], {}, "Choose with --split train or test"),
        (["batch_0.bin"], {"resize": 8}, "--resize is for picture files"),
        (["batch_0.bin"], {"mean": Path("a.npz")}, "a.npz exists already"),
        (["batch_0.bin"], {"mean": OUT}, "named for two outputs"),
    ],
    ids=range(7),
)
def test_refusals(names, options, message):
    with pytest.raises(JobError, match=message):
        convert_data(names, OUT, **options)
    assert not OUT.parent.exists()


def test_a_folder_is_no_output():
    with pytest.raises(JobError, match="exists already"):
        convert_data(["batch_0.bin"], Path())


def test_a_full_disk_leaves_nothing(monkeypatch):
    def fail(file, examples):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(conversion, "write_records", fail)
    with pytest.raises(JobError, match=r"Cannot write out/train\.bin: No space"):
        convert_data(["batch_0.bin"], OUT)
    assert not list(OUT.parent.iterdir())
