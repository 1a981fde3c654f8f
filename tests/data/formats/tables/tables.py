"""Jobs on small tables, for the tests of this folder."""

from singa_py.job.sources.sources import load_source
from singa_py.job.spec.load import job_from_dict


def job_for(folder, content, loss="cross_entropy", layers=None, **data):
    """`content` becomes the training file, and any data.test that has lines the test file."""
    files = {"train": content} | ({"test": data.pop("test")} if "test" in data else {})
    for split, own in files.items():
        name = f"{split} (1).CSV"
        (folder / name).write_bytes(own.encode() if isinstance(own, str) else own)
        data.setdefault(split, name)
    table = {
        "data": data,
        "model": {"layers": layers or [{"type": "linear", "units": 2}], "loss": loss},
        "train": {"batch": 8, "epochs": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    return job_from_dict(table, folder / "job.toml")


def read(folder, content, **options):
    return load_source(job_for(folder, content, **options))


def values(source, split="train"):
    return source.splits[split].x.tolist(), source.splits[split].y.tolist()
