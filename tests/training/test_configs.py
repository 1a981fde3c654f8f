"""A few steps of each example job on its real data, with one digest on three layouts."""

import gzip

import numpy as np
import pytest

from tests.training.harness import CHECKOUT, Layout, assert_same_bits, train


def shakespeare(data, folder):
    text = (data / "tiny-shakespeare/input.txt").read_text()
    (folder / "input.txt").write_text("".join(sorted(set(text))) + text[:9000])
    return []


def fashion(data, folder):
    for column, name, offset, shape in (
        ("x", "images-idx3", 16, (-1, 28, 28)),
        ("y", "labels-idx1", 8, -1),
    ):
        content = gzip.decompress((data / f"fashion-mnist/t10k-{name}-ubyte.gz").read_bytes())
        np.save(
            folder / column, np.frombuffer(content, np.uint8, offset=offset).reshape(shape)[:225]
        )
    return [f"--set=data.{split}={{x='x.npy', y='y.npy'}}" for split in ("train", "test")]


def treebank(data, folder):
    for name in ("train.txt", "dev.txt", "test.txt"):
        lines = (data / "sst" / name).read_bytes().splitlines(keepends=True)
        (folder / name).write_bytes(b"".join(lines[::40]))
    return []


@pytest.mark.parametrize(
    ("name", "cut_down"),
    [
        ("shakespeare-lstm", shakespeare),
        ("shakespeare-transformer", shakespeare),
        ("fashion-resnet", fashion),
        ("sst-tree-lstm", treebank),
    ],
)
@pytest.mark.slow
def test_one_digest_locally_over_zeromq_and_under_mpirun(name, cut_down, shared, tmp_path):
    job, flags = CHECKOUT / f"configs/{name}.toml", cut_down(shared / "data", tmp_path)
    flags += [f"--set=data.root={tmp_path}", "--set=train.steps=6", "--set=train.log_every=1"]
    local = train(job, tmp_path / "local", Layout(threads=2), *flags)
    assert local.metrics[-1]["loss"] < local.metrics[0]["loss"]
    for layout in Layout(workers=3), Layout(workers=2, mpi=True):
        run = train(job, tmp_path / str(layout), layout, *flags)
        assert all(run.metrics[0]["grains"])
        assert_same_bits(run, local)
