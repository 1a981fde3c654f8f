import gzip
import tomllib

import numpy as np
import pytest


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
