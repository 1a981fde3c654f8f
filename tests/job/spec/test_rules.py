"""The rules between keys, each broken by a few overrides of a valid job."""

import pytest

from singa_py.errors import JobError
from tests.job.jobs import load

LOCAL = "train.mode=local train.groups=2 train.period=2"
ARRAYS = "{x='x',y='y'}"
BROKEN = [
    ("data.python=f.py", 'must name a file and a function, as "file.py:name".'),
    ("data.python=f.py:g", "data.train: does not go with data.python. Remove it."),
    ("data.options.a=1", "needs data.python. Remove it."),
    ("data={}", "missing. Add it, or data.python."),
    ("model.python=f.py:g", "model.layers: does not go with model.python. Remove it."),
    ("model.static=true", "needs model.python. Remove it."),
    ("train.mode=stale", 'train.staleness: missing. Mode "stale" needs it.'),
    ("train.mode=local train.groups=2", 'train.period: missing. Mode "local" needs it.'),
    (
        "train.groups=2",
        'is not for mode "sync". Remove it, or set train.mode = "local" or "async".',
    ),
    (f"{LOCAL} train.outer_lr=1", 'needs train.merge = "nesterov". Add that.'),
    ("cluster.device=tpu", """'tpu' is no device. Write "cpu" or, say, "gpu(0)"."""),
    ("train.snapshot_every=2", "needs train.snapshot. Set that, or remove this."),
    (f"data.train={ARRAYS} data.format=npz", "is not for { x, y } arrays."),
    (f"data.test={ARRAYS}", "some splits are { x, y } arrays and some are not."),
    ("data.mean=0", 'needs data.normalize = "fixed" or "unit". Set that, or remove this.'),
    ("train.random_skip=0", 'needs train.order = "wrap". Set that, or remove this.'),
    ("train.order=wrap", "needs train.shuffle = false, and no train.drop_last."),
    ("train.order=lanes train.shuffle=false", '"lanes" is for data.format = "text".'),
]


@pytest.mark.parametrize(("overrides", "message"), BROKEN)
def test_a_broken_rule_is_explained(tmp_path, overrides, message):
    with pytest.raises(JobError) as caught:
        load(tmp_path, *overrides.split())
    assert message in str(caught.value)


def test_keys_that_go_together_load(tmp_path):
    job = load(tmp_path, *LOCAL.split(), "train.merge=nesterov", "train.outer_lr=1")
    assert (job.train.mode, job.train.outer_lr) == ("local", 1)
