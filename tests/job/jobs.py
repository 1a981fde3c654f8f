"""A small valid job for tests to vary."""

from singa_py.job.spec.load import load_job

JOB = """\
[data]
train = "train.csv"

[model]
layers = [{ type = "linear", units = 4 }, { type = "relu" }, { type = "linear", units = 2 }]
loss = "cross_entropy"

[train]
epochs = 2
batch = 8

[updater]
type = "adam"
lr = 0.01
schedule = { type = "cosine" }
"""


def load(folder, *overrides, text=JOB):
    path = folder / "job.toml"
    path.write_text(text, encoding="utf-8")
    return load_job(path, overrides)
