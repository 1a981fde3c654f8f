import gzip
import tomllib

import numpy as np
import pytest

from tests.training.harness import train
from tests.training.paced import Paced


def _first_examples(path, count):
    with gzip.open(path) as file:
        dimensions = file.read(4)[3]
        shape = (count, *np.frombuffer(file.read(4 * dimensions), ">u4")[1:].tolist())
        return np.frombuffer(file.read(np.prod(shape)), np.uint8).reshape(shape)


@pytest.fixture(scope="session")
def fashion(shared):
    """Gives a Fashion-MNIST job and the first examples of its splits, as `write_job` takes them."""

    def load(name, **counts):
        job = tomllib.loads((shared / f"jobs/fashion-{name}.toml").read_text())
        root, splits = shared / "jobs" / job["data"].pop("root"), {}
        for split, count in counts.items():
            files = job["data"].pop(split)
            splits[split] = tuple(_first_examples(root / files[key], count) for key in "xy")
        return job, splits

    return load


@pytest.fixture
def paced(tmp_path):
    return Paced(tmp_path)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The run of the paced job in local mode. It also compiles the kernels."""
    paced = Paced(tmp_path_factory.mktemp("undisturbed"))
    paced.hurry()
    return train(paced.job, paced.out)
