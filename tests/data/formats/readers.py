"""Jobs for the tests of readers, which differ in their [data] tables."""

from singa_py.data.files import DataFile
from singa_py.job.sources.sources import load_source
from singa_py.job.spec.load import job_from_dict


def table(root, data, loss="cross_entropy", layers=({"type": "flatten"},), units=2):
    return {
        "data": {"root": str(root), **data},
        "model": {"layers": [*layers, {"type": "linear", "units": units}], "loss": loss},
        "train": {"batch": 12, "grain": 2, "steps": 4},
        "updater": {"type": "sgd", "lr": 0.1},
    }


def job(root, data, **model):
    return job_from_dict(table(root, data, **model), root / "job.toml")


def source(root, loss="cross_entropy", **data):
    return load_source(job(root, data, loss=loss))


def files(*paths):
    return [DataFile(path, "DATA") for path in paths]
